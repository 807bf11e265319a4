"""Small reads with clear errors, and writes that appear whole or not at all."""

import codecs
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertjax.base import drafts, storage
from bertjax.base.errors import BertjaxError

HEADER_LIMIT = 16 << 20


@contextmanager
def file_errors(action: str, path: object) -> Iterator[None]:
    """Turn the disk's or the bucket's complaint into one line that names the file."""
    try:
        yield
    except Exception as error:
        if not storage.is_storage_error(error):
            raise
        is_absent = isinstance(error, FileNotFoundError)  # a bucket's client gives no more than the name
        reason = getattr(error, "strerror", None) or ("no such object or bucket" if is_absent else error)
        raise BertjaxError(f"cannot {action} {path}: {reason}") from None


def check_not_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise BertjaxError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder")


def read_text(path: Path) -> str:
    """The file's text with its line endings as they are."""
    with file_errors("read", path):
        content = path.read_bytes()
    check_not_pointer(path, content)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise BertjaxError(f"{path} is not UTF-8 text (byte {error.start})") from None


def check_header_size(path: Path, size: int) -> None:
    """Configs and lists of tensors are small, so a large one is refused before it is parsed."""
    if size > HEADER_LIMIT:
        raise BertjaxError(f"{path} has a header of {size:,} bytes, and the limit is {HEADER_LIMIT >> 20} MiB")


def read_json(path: Path, kind: type = dict) -> Any:
    with file_errors("read", path):
        check_header_size(path, path.stat().st_size)
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BertjaxError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise BertjaxError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: Any) -> None:
    write_file(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def write_file(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)


def check_version(path: object, found: Any, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise BertjaxError(f"{path} has no valid format version")
    if found > newest:
        raise BertjaxError(f"{path} has format version {found} and this bertjax reads up to {newest}; upgrade bertjax")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """The one way to write a file: a path on this machine, whose content reaches `destination` if the block succeeds.

    An earlier file is replaced in one step, and its mode is kept. A pipe or a device is written into.
    """
    destination = storage.as_path(destination)
    with file_errors("write", destination):
        if storage.is_remote(destination):
            with storage.scratch_for(destination) as draft:
                yield draft
                storage.upload(draft, destination)
        elif storage.is_stream(destination):
            with storage.scratch_for(destination) as draft:
                yield draft
                with draft.open("rb") as content, destination.open("ab") as stream:
                    shutil.copyfileobj(content, stream)
        else:
            target = destination.resolve()
            with drafts.draft_of(target) as draft:
                draft.touch()
                yield draft
                drafts.flush(draft)
                drafts.keep_access(target, draft)
                draft.replace(target)
