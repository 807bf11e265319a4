"""From the name of a data file to its lines."""

import functools
import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from bertjax.core.data_config import Inputs, Listed
from bertjax.core.errors import BertjaxError, suggest
from bertjax.core.files import check_not_pointer, file_errors
from bertjax.data import remote
from bertjax.data.decoding import RECORD_LIMIT, decode, too_long

_SAMPLES = Path(__file__).parents[1] / "samples"


@dataclass(frozen=True)
class Source:
    name: str
    """What messages call it"""
    path: Path
    listed: Listed | None = None
    """Examples from Python, which stand in for the file's content"""

    @property
    def suffix(self) -> str:
        return Path(re.sub(r"\.(gz|zst|zstd|bz2|xz)$", "", self.name.lower())).suffix

    @functools.cached_property
    def magic(self) -> bytes:
        with file_errors("read", self.name), self.path.open("rb") as raw:
            return raw.read(32)

    @functools.cached_property
    def head(self) -> str:
        """The start of the text, to tell its layout by."""
        with closing(self.blocks()) as blocks:  # type: ignore[type-var]
            return next(blocks, "")

    def blocks(self) -> Iterator[str]:
        with file_errors("read", self.name), self.path.open("rb") as raw:
            check_not_pointer(self.path, raw.peek())
            yield from decode(raw, self.name)

    def lines(self) -> Iterator[str]:
        """Decoded lines, each ending in "\\n" whatever the file uses."""
        number, rest = 1, ""
        for block in self.blocks():
            lines = block.split("\n")
            lines[0] = rest + lines[0]
            if len(lines[0]) > RECORD_LIMIT:
                raise too_long(f"{self.name}:{number}")
            rest = lines.pop()
            number += len(lines)
            for line in lines:
                yield line + "\n"
        if rest:
            yield rest + "\n"


def find_sources(names: Inputs) -> Iterator[Source]:
    """What paths, globs, URLs, `sample:NAME`, `-` (standard input) and Python lists stand for.

    A pipe or a file in a bucket is copied to a path that lasts until the next source is asked for.
    """
    for given in names:
        name = str(given)
        if isinstance(given, Listed):
            yield Source(name, Path(os.devnull), given)
        elif name == "-":
            yield from _copied("standard input", sys.stdin.buffer)
        elif name.startswith("sample:"):
            samples = {f"sample:{file.name}": file for file in sorted(_SAMPLES.iterdir()) if file.suffix != ".md"}
            if name not in samples:
                raise BertjaxError(f"{name} does not exist; {suggest(name, samples)}")
            yield Source(name, samples[name])
        elif name.startswith("hf://"):
            yield from (Source(url, path) for url, path in remote.hub_files(name))
        elif name.startswith("gs://"):
            for url, stream in remote.bucket_files(name):
                yield from _copied(url, stream)
        else:
            yield from _local(name)


def _local(name: str) -> Iterator[Source]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    with file_errors("read", name):
        if path.is_fifo():
            yield from _copied(name, path.open("rb"))
        elif (path / "seq.in").is_file():
            yield Source(str(Path(name, "seq.in")), path / "seq.in")
        elif path.is_dir():
            raise BertjaxError(f"{name} is a folder; name its files, as in '{Path(name, '*.txt')}'")
        elif path.exists():
            yield Source(name, path)
        elif matches := sorted(one for one in glob.glob(str(path), recursive=True) if not Path(one).is_dir()):  # noqa: PTH207
            yield from (Source(match, Path(match)) for match in matches)
        else:
            remedy = "; download it first, as only hf:// and gs:// are fetched" if "://" in name else ""
            raise BertjaxError(f"{name} does not exist{remedy}")


def _copied(name: str, stream: IO[bytes]) -> Iterator[Source]:
    with tempfile.TemporaryDirectory() as scratch:  # finding a file's layout reads its start more than once
        path = Path(scratch, "input")
        with remote.fetching(name), stream, path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        yield Source(name, path)
