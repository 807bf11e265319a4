"""What every container shares: tensors that are read on demand, and one wording for a damaged file."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_not_pointer, file_errors

_MOST_ENTRIES = 1 << 18
_DEEPEST_NESTING = 16
# What parsing raises on bytes that are not what they should be.
_MALFORMED = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class Stored:
    """A tensor still in its file. Optimizer state is twice the size of the weights, and is never read."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.load(), dtype)


@contextmanager
def parsing(path: Path, kind: str, *library_errors: type[Exception]) -> Iterator[None]:
    """Turn any error from parsing `path` into one that says it is not a whole file of this kind."""
    malformed: tuple[type[Exception], ...] = (*_MALFORMED, *library_errors)
    with file_errors("read", path):
        _check_start(path)
        try:
            yield
        except malformed as error:
            reason = str(error).partition("\n")[0][:200]
            raise BertjaxError(f"{path} is cut short, damaged or not a {kind} file ({reason})") from None


def leaves(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Flatten nested dicts into one with dotted names. A pickle's dicts can contain themselves, hence the limits."""
    flat: dict[str, Any] = {}
    visited = 0

    def visit(branch: Mapping[Any, Any], prefix: str, depth: int) -> None:
        nonlocal visited
        visited += len(branch)
        if depth > _DEEPEST_NESTING or visited > _MOST_ENTRIES:
            raise ValueError("its dicts are nested too deeply or have too many entries")
        for key, value in branch.items():
            if isinstance(value, Mapping):
                visit(value, f"{prefix}{key}.", depth + 1)
            elif flat.setdefault(f"{prefix}{key}", value) is not value:
                raise ValueError(f"two entries are named {prefix}{key}")

    visit(tree, "", 0)
    return flat


def _check_start(path: Path) -> None:
    """Refuse what a failed download leaves: an empty file, a Git LFS pointer or a web page."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise BertjaxError(f"{path} is empty: its download or copy was cut short")
    check_not_pointer(path, start)
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise BertjaxError(f"{path} is a web page, not the file that it links to; download the raw file")
