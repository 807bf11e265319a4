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
        raise BertjaxError(f"cannot {action} {path}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    system_message = getattr(error, "strerror", None)
    if system_message:
        return system_message
    if isinstance(error, FileNotFoundError):  # a bucket's client gives no more than the name
        return "no such object or bucket"
    return str(error)


def check_not_pointer(path: Path, start: bytes) -> None:
    """Refuse a file whose first bytes are those of a Git LFS pointer."""
    if start.startswith(b"version https://git-lfs"):
        raise BertjaxError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder")


def read_text(path: Path) -> str:
    """Read UTF-8 text, or UTF-16 that has a byte order mark. Line endings stay as they are."""
    with file_errors("read", path):
        content = path.read_bytes()
    check_not_pointer(path, content)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise BertjaxError(f"{path} is not UTF-8 text (byte {error.start})") from None


def check_header_size(path: Path, size: int) -> None:
    """Refuse a large config or list of tensors before it is parsed, as real ones are small."""
    if size > HEADER_LIMIT:
        raise BertjaxError(f"{path} has a header of {size:,} bytes, and the limit is {HEADER_LIMIT >> 20} MiB")


def read_json(path: Path, expected: type = dict) -> Any:
    """Read a small JSON file that must hold the `expected` type, a dict or a list."""
    with file_errors("read", path):
        check_header_size(path, path.stat().st_size)
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BertjaxError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, expected):
        shape = "object" if expected is dict else "array"
        raise BertjaxError(f"{path} must hold a JSON {shape}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, which is empty if there is no file."""
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: Any) -> None:
    """Write indented JSON, whole or not at all."""
    write_file(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def write_file(path: Path, content: bytes) -> None:
    """Write a file, whole or not at all."""
    with staged(path) as draft:
        draft.write_bytes(content)


def check_version(path: object, version: Any, newest: int) -> None:
    """Refuse a stored file that has no format version, or a later one than `newest`."""
    if type(version) is not int or version < 1:
        raise BertjaxError(f"{path} has no valid format version")
    if version > newest:
        raise BertjaxError(
            f"{path} has format version {version} and this bertjax reads up to {newest}; upgrade bertjax"
        )


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path on this machine, whose content reaches `destination` if the block succeeds.

    Every file is written this way. An earlier one is replaced in one step, and its mode is kept.
    A pipe or a device is written into.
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
