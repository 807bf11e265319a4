"""Paths on this machine or in a Cloud Storage bucket, and the few things that differ between them.

This is the one route to a bucket. Every request goes through fsspec, and `as_path` gives its `pathlib` face.
Only Orbax makes a client of its own, for a checkpoint's arrays.
"""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError, require

PathName = str | os.PathLike[str]
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr)|(/dev|/proc/[^/]+)/fd/\d+")
_BUCKET = re.compile(r"gs://?")  # `pathlib` leaves one slash of the two
_CLIENT_OPTIONS: dict[str, Any] = {"use_listings_cache": False}  # other hosts write to the same folders
_CLIENT_PACKAGES = "gcsfs", "aiohttp", "google"
_BUCKET_READS = 64


def is_remote(name: object) -> bool:
    """Say whether a name or a path is in a bucket."""
    return bool(_BUCKET.match(str(name)))


def as_path(name: PathName) -> Path:
    """Turn a name into a path. One in a bucket has `Path`'s methods, but no renames, and cannot be passed to `open`."""
    if not is_remote(name):
        return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    require("gcsfs", "gcsfs universal-pathlib", "a gs:// path")
    upath = require("upath", "gcsfs universal-pathlib", "a gs:// path")
    key = _BUCKET.sub("", str(name), count=1).strip("/")
    if not key:
        raise BertjaxError(f"{name} names no bucket; write gs://BUCKET/FOLDER")
    return upath.UPath(f"gs://{key}", **_CLIENT_OPTIONS)


def bucket_client(purpose: str) -> Any:
    """Return the fsspec file system behind every `gs://` path. An error for a missing package names the `purpose`."""
    require("gcsfs", "gcsfs", purpose)
    return require("fsspec", "gcsfs", purpose).filesystem("gs", **_CLIENT_OPTIONS)


@contextmanager
def shared_client_options(path: Path) -> Iterator[None]:
    """Give our options to the client that Orbax makes for `path`, which only fsspec's config reaches."""
    if not is_remote(path):
        yield
        return
    from fsspec.config import conf

    before = dict(conf)
    conf["gs"] = _CLIENT_OPTIONS | conf.get("gs", {})
    try:
        yield
    finally:
        conf.clear()
        conf.update(before)


def is_storage_error(error: Exception) -> bool:
    """Say whether a disk or a bucket raised this. A bucket's client has errors of its own beside `OSError`."""
    package = type(error).__module__.partition(".")[0]
    return isinstance(error, OSError) or package in _CLIENT_PACKAGES


def is_stream(path: Path) -> bool:
    """Say whether it is a pipe, a device or an open descriptor such as /dev/stdout, which must never be replaced."""
    if is_remote(path) or not path.exists() or path.is_dir():
        return False
    if not path.is_file() or _DESCRIPTOR.fullmatch(str(path)):
        return True
    return path.is_symlink() and is_stream(path.parent / path.readlink())


def resolved(path: Path) -> Path:
    """Return the absolute path with its links followed. A bucket has none, so its paths stay as they are."""
    return path if is_remote(path) else path.resolve()


def concurrent_reads(path: Path) -> int:
    """Return how many small reads it takes at once to hide the storage's latency."""
    return _BUCKET_READS if is_remote(path) else 1


def version_of(path: Any) -> object:
    """Return a value that changes when the file is replaced, or None if there is no file."""
    try:
        if is_remote(path):
            return path.fs.info(path.path).get("generation", "")
        details = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return details.st_ino, details.st_mtime_ns


def names_in(folder: Path) -> list[str]:
    """List a folder. One that does not exist has no names, since a bucket cannot tell it from an empty one."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        if not is_remote(folder) and folder.exists():
            raise
        return []


def sizes_in(folder: Any) -> dict[str, int]:
    """Return the size of every file under `folder`, by its path from there. A bucket answers in one listing."""
    sizes = {}
    if is_remote(folder):
        prefix = folder.path.rstrip("/") + "/"
        for key, details in folder.fs.find(prefix, detail=True).items():
            if key.startswith(prefix) and not key.endswith("/"):
                sizes[key.removeprefix(prefix)] = details["size"]
        return sizes
    for parent, _, names in os.walk(folder):
        for name in names:
            file = Path(parent, name)
            with suppress(FileNotFoundError):  # another process's draft
                sizes[file.relative_to(folder).as_posix()] = file.stat().st_size
    return sizes


def objects_matching(pattern: str) -> dict[str, tuple[int, str]]:
    """Return the size and generation of each object that a `gs://` name or glob stands for. A true name comes first."""
    path: Any = as_path(pattern)
    if path.is_file():
        listing = {path.path.lstrip("/"): path.fs.info(path.path)}
    else:
        listing = path.fs.glob(path.path, detail=True)
    objects = {}
    for key, details in sorted(listing.items()):
        if details["type"] == "file":
            objects[f"gs://{key}"] = details["size"], details["generation"]
    return objects


def read_range(path: Any, start: int, stop: int) -> bytes:
    """Read the bytes from `start` up to `stop`, and no others."""
    if not isinstance(path, Path):  # quicker than `is_remote`, and this runs for every row of a batch
        return path.fs.cat_file(path.path, start, stop)
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        return file.read(stop - start)


def write_bytes(path: Any, content: bytes, *, must_be_new: bool = False) -> None:
    """Write in place, as a lock or a mark needs. Any other file is written through `files.staged`."""
    if is_remote(path):
        path.fs.pipe_file(path.path, content, mode="create" if must_be_new else "overwrite")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb" if must_be_new else "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def upload(local: Path, remote: Any) -> None:
    """Copy a file to a bucket, where it appears whole or not at all."""
    remote.fs.put_file(str(local), remote.path)


def download(remote: Any, local: Path) -> None:
    """Copy an object to this machine."""
    local.parent.mkdir(parents=True, exist_ok=True)
    remote.fs.get_file(remote.path, str(local))


def copy_object(source: Any, destination: Any) -> None:
    """Have the bucket copy an object, so that no byte comes to this machine."""
    source.fs.cp_file(source.path, destination.path)


@contextmanager
def scratch_for(remote: Path) -> Iterator[Path]:
    """Yield a temporary local path that ends as `remote` does, so that messages about it can be understood."""
    parts = [part for part in str(remote).removeprefix("gs:").split("/") if part != ".."]
    with tempfile.TemporaryDirectory(prefix="bertjax-") as scratch:
        local = Path(scratch, *parts)
        local.parent.mkdir(parents=True, exist_ok=True)
        yield local


@contextmanager
def scratch_in(folder: Path, prefix: str) -> Iterator[Path]:
    """Yield a temporary folder, inside `folder` if that is on a disk, as the system's may lie in memory."""
    parent = None if is_remote(folder) else folder
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch:
        yield Path(scratch)


def move(folder: Any, destination: Any) -> None:
    """Move a folder. In a bucket that is not one step: every object is copied before any is deleted."""
    if not is_remote(folder):
        folder.rename(destination)
        return
    for name in sizes_in(folder):
        copy_object(folder / name, destination / name)
    remove(folder)


def remove(path: Any) -> None:
    """Remove a file or a whole folder, if it is there. The name is never taken for a pattern, nor a link followed."""
    if is_remote(path):
        _remove_objects(path)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_objects(path: Any) -> None:
    if not path.exists():
        return
    if not glob.has_magic(path.path):
        path.fs.rm(path.path, recursive=True)  # in batches, and with the folders of a bucket that has them
        return
    # `rm` would read run[12] as run1 and run2.
    files = [path / name for name in sizes_in(path)]
    if path.is_file():
        files.insert(0, path)
    for file in files:
        file.fs.rm_file(file.path)
