"""Replacing a model's files in a folder that stays where it is, since it may be a mount point or a working directory.

Several renames are not one step. So a whole copy of the new files waits in a hidden folder until the last is done:
a failure undoes the renames, and after a kill, readers take that copy and the next writer finishes the work.
"""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from bertjax.base import storage
from bertjax.base.files import file_errors, staged

_SCRATCH, _PENDING = ".bertjax-scratch", ".bertjax-pending"


def whole_copy(folder: Path) -> Path:
    """Where to read the folder's model from."""
    return folder / _PENDING if not storage.is_remote(folder) and (folder / _PENDING).is_dir() else folder


def contents(folder: Path) -> set[str]:
    """The folder's names, as they are once a replacement is finished. A new disk counts as empty."""
    names = {name for one in {folder, whole_copy(folder)} for name in storage.names_in(one)}
    return names - {_SCRATCH, _PENDING, "lost+found"}


@contextmanager
def staged_folder(folder: Path, replaced: Collection[str]) -> Iterator[Path]:
    """An empty folder to write to. If the block succeeds, its files take the place of those that match `replaced`."""
    folder = storage.as_path(folder)
    with file_errors("write", folder):
        if storage.is_remote(folder) or not folder.exists():
            with staged(folder) as draft:
                draft.mkdir()
                yield draft
                if storage.is_remote(folder):
                    _clear_bucket(folder, replaced)
            return
        scratch, pending = folder / _SCRATCH, folder / _PENDING
        with _one_writer(folder):
            try:
                storage.remove(scratch)
                if pending.exists():
                    _install(folder, replaced, is_new=False)
                (scratch / "new").mkdir(parents=True)
                yield scratch / "new"
                _install(folder, replaced, is_new=True)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)


def _install(folder: Path, replaced: Collection[str], is_new: bool) -> None:
    scratch, pending = folder / _SCRATCH, folder / _PENDING
    source = scratch / "new" if is_new else pending
    names = sorted(storage.sizes_in(source), key=_is_config)
    shutil.copytree(source, scratch / "copy", copy_function=_link_or_copy)
    old = {path for pattern in replaced for path in folder.glob(pattern)}
    old |= {folder / name for name in names if not (folder / name).is_dir()}
    # Other programs know a model by its config, which is absent for as long as the files are mixed.
    outgoing = sorted(old, key=lambda path: (not _is_config(path.name), len(path.parts)))
    moves = [(source, pending)] if is_new else []
    moves += [(path, scratch / f"old-{index}") for index, path in enumerate(outgoing)]
    moves += [(scratch / "copy" / name, folder / name) for name in names]
    started = []
    try:
        for here, there in (*moves, (pending, scratch / "done")):
            if os.path.lexists(here):
                there.parent.mkdir(parents=True, exist_ok=True)
                started.append((here, there))
                here.replace(there)
    except BaseException:
        for here, there in reversed(started):
            if os.path.lexists(there) and not here.is_file():  # else that rename never happened
                there.replace(here)
        raise
    shutil.rmtree(scratch, ignore_errors=True)


def _clear_bucket(folder: Path, replaced: Collection[str]) -> None:
    """A bucket has no renames, so the old entries go just before the new ones come."""
    for name in sorted(storage.names_in(folder), key=lambda name: not name.endswith(".json")):
        if any(fnmatch(name, pattern) for pattern in replaced):
            storage.remove(folder / name)


def _is_config(name: str) -> bool:
    return name in storage.CONFIGS


def _link_or_copy(source: str, to: str) -> None:
    try:
        os.link(source, to)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, to)


@contextmanager
def _one_writer(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
