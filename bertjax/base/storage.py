"""Paths that are either on this machine or in a Cloud Storage bucket, and the few things that differ between them."""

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


def is_remote(name: object) -> bool:
    return bool(_BUCKET.match(str(name)))


def as_path(name: PathName) -> Path:
    """For a `gs://` name, an object with `Path`'s methods. It has no renames, and cannot be passed to `open`."""
    if not is_remote(name):
        return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    _, upath = (require(module, "gcsfs universal-pathlib", "a gs:// path") for module in ("gcsfs", "upath"))
    if not (key := _BUCKET.sub("", str(name), count=1).strip("/")):
        raise BertjaxError(f"{name} names no bucket; write gs://BUCKET/FOLDER")
    return upath.UPath(f"gs://{key}", use_listings_cache=False)  # other hosts write to the same folders


def is_storage_error(error: Exception) -> bool:
    """A bucket's client raises its own errors for what a disk calls an `OSError`."""
    return isinstance(error, OSError) or type(error).__module__.partition(".")[0] in ("gcsfs", "aiohttp", "google")


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor such as /dev/stdout, which must never be replaced."""
    if is_remote(path) or not path.exists() or path.is_dir():
        return False
    if not path.is_file() or _DESCRIPTOR.fullmatch(str(path)):
        return True
    return path.is_symlink() and is_stream(path.parent / path.readlink())


def version_of(path: Any) -> object:
    """A value that changes when the file is replaced, or None if there is none."""
    try:
        if is_remote(path):
            return path.fs.info(path.path).get("generation", "")
        details = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return details.st_ino, details.st_mtime_ns


def names_in(folder: Path) -> list[str]:
    """Nothing for a folder that does not exist, since a bucket cannot tell that from an empty one."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        if not is_remote(folder) and folder.exists():
            raise
        return []


def sizes_in(folder: Any) -> dict[str, int]:
    """Of every file under `folder`, by its path from there. A bucket answers in one listing."""
    if not is_remote(folder):
        sizes = {}
        for file in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
            with suppress(FileNotFoundError):  # another process's draft
                sizes[file.relative_to(folder).as_posix()] = file.stat().st_size
        return sizes
    prefix = folder.path.rstrip("/") + "/"
    found = folder.fs.find(prefix, detail=True).items()
    return {key.removeprefix(prefix): one["size"] for key, one in found if key.startswith(prefix) and key[-1] != "/"}


def objects_matching(pattern: str) -> dict[str, tuple[int, str]]:
    """The size and generation of each object that a `gs://` name or glob stands for. A true name comes first."""
    path: Any = as_path(pattern)
    if path.is_file():
        found = [(path.path.lstrip("/"), path.fs.info(path.path))]
    else:
        found = sorted(path.fs.glob(path.path, detail=True).items())
    return {f"gs://{key}": (one["size"], one["generation"]) for key, one in found if one["type"] == "file"}


def read_range(path: Any, start: int, stop: int) -> bytes:
    if not isinstance(path, Path):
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
    remote.fs.put_file(str(local), remote.path)


def copy_object(remote: Any, to: Any) -> None:
    """The bucket does it, so no byte comes to this machine."""
    remote.fs.cp_file(remote.path, to.path)


def download(remote: Any, local: Path) -> None:
    local.parent.mkdir(parents=True, exist_ok=True)
    remote.fs.get_file(remote.path, str(local))


@contextmanager
def scratch_for(remote: Path) -> Iterator[Path]:
    """A temporary local path that ends as `remote` does, so that messages about it can be understood."""
    with tempfile.TemporaryDirectory(prefix="bertjax-") as scratch:
        local = Path(scratch, *(part for part in str(remote).removeprefix("gs:").split("/") if part != ".."))
        local.parent.mkdir(parents=True, exist_ok=True)
        yield local


def move(folder: Any, to: Any) -> None:
    if not is_remote(folder):
        folder.rename(to)
        return
    for name in sizes_in(folder):
        copy_object(folder / name, to / name)
    remove(folder)


def remove(path: Any) -> None:
    """A file or a whole folder, if it is there. The name is never taken for a pattern, nor a link followed."""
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
    objects = [path] if path.is_file() else []
    objects += [path / name for name in sizes_in(path)]
    for one in objects:
        one.fs.rm_file(one.path)
