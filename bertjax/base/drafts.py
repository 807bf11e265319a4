"""The hidden folders in which files wait until they are whole. A writer locks its own, so abandoned ones stand out."""

import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bertjax.base import storage
from bertjax.base.locks import lock

_SCRATCH = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)
_DRAFT = "new"
_LOCK = "lock"


def is_draft(name: str) -> bool:
    """Say whether this is the name of a draft's folder."""
    return bool(_SCRATCH.fullmatch(name))


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """Yield a path to write at, in a private folder beside `target` that goes when the block ends.

    Any drafts of `target` that killed processes left are removed first.
    """
    _remove_abandoned(target)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    scratch.mkdir(0o700, parents=True)
    try:
        with lock(scratch / _LOCK):
            yield scratch / _DRAFT
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that killed processes left. The caller must hold the folder against all other machines."""
    if storage.is_remote(folder):
        return
    for name in filter(is_draft, storage.names_in(folder)):
        if _is_live(folder / name) is not True:
            shutil.rmtree(folder / name, ignore_errors=True)


def flush(draft: Path) -> None:
    """Put a file, or a folder's files, on the disk. After a power cut, empty files could otherwise replace the old."""
    files = [draft]
    if draft.is_dir():
        files = [draft / name for name in storage.sizes_in(draft)]
    for path in files:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def keep_access(old: Path, draft: Path) -> None:
    """Give a draft the mode of the file that it replaces, and as far as the system allows its group and owner."""
    if not old.is_file():
        return
    details = old.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(draft, -1, details.st_gid)
            os.chown(draft, details.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        draft.chmod(stat.S_IMODE(details.st_mode))


def _remove_abandoned(target: Path) -> None:
    """Remove the dead drafts of `target`. Other files' stay: they may be those of a machine that locks do not reach."""
    if not os.access(target.parent, os.R_OK):
        return
    for name in storage.names_in(target.parent):
        match = _SCRATCH.fullmatch(name)
        if not match or match[1] != target.name:
            continue
        scratch = target.parent / name
        # Drafts are begun only under the lock, so a folder with none may be a writer's that is just starting.
        has_begun = any(entry.name != _LOCK for entry in scratch.glob("*"))
        if has_begun and _is_live(scratch) is False:
            shutil.rmtree(scratch, ignore_errors=True)


def _is_live(scratch: Path) -> bool | None:
    """Say whether a process is still writing this draft, or return None where there are no locks to tell by."""
    try:
        with lock(scratch / _LOCK, wait=False) as has_locks:
            return False if has_locks else None
    except OSError:  # its writer holds it, or it is another user's
        return True
