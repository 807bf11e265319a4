"""Replacing a model's files in a folder that stays where it is, since it may be a mount point or a working directory.

Several renames are not one step. So a whole copy of the new files waits in a hidden folder until the last is in place.
A failure undoes the renames, and after a kill, readers take that copy and the next writer finishes the work.

A bucket has no renames. There the hidden copy is uploaded, and the old files are touched only once a marker says that
it is whole.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from bertjax.base import drafts, storage
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import file_errors
from bertjax.base.lease import Lease
from bertjax.base.locks import lock
from bertjax.base.notices import notice
from bertjax.base.overlap import matches

_PENDING = ".bertjax-pending"
_UPLOAD = ".bertjax-upload"
_MARKER = ".bertjax-whole"
_LEASE = ".bertjax-lock"
_ATTEMPTS = 5
# Programs know by one of these that a folder has a model, so it is absent for as long as the files are mixed.
_CONFIGS = (
    "bertjax.json",
    "config.json",
    "bert_config.json",
    "adapter_config.json",
    "latest_checkpointed_iteration.txt",
)
_NOT_WEIGHTS = "", ".json", ".txt", ".md", ".model"

Result = TypeVar("Result")


def is_hidden(name: str) -> bool:
    """Say whether this path inside a folder is part of a save that is under way, or was cut short."""
    first = name.partition("/")[0]
    return first.startswith(".bertjax-") or drafts.is_draft(first)


def whole_copy(folder: Path) -> Path:
    """Return where to read the folder's model from: the hidden copy during a save, and otherwise the folder."""
    if storage.is_remote(folder):
        if (folder / _UPLOAD / _MARKER).exists():
            return folder / _UPLOAD
    elif (folder / _PENDING).is_dir():
        return folder / _PENDING
    return folder


def contents(folder: Path) -> set[str]:
    """Return the folder's names, as they are once a replacement is finished. A new disk counts as empty."""
    names = {name for place in {folder, whole_copy(folder)} for name in storage.names_in(place)}
    return {name for name in names if not is_hidden(name) and name != "lost+found"}


def files_matching(folder: Path, patterns: Collection[str]) -> set[str]:
    """Return the files that fit any of these globs, by their paths from `folder`. A folder that fits is the user's."""
    if storage.is_remote(folder):
        globs = [pattern.split("/") for pattern in patterns]
        return {name for name in storage.sizes_in(folder) if any(matches(name.split("/"), glob) for glob in globs)}
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in paths if not path.is_dir()}


def read_one_model(path: Path, read: Callable[[Path], Result]) -> Result:
    """Call `read` on a model's folder or file, and make sure that every file it saw is of the same save.

    On a disk a writer waits for it. Where locks do not reach, as in a bucket, it starts again if a save came between.
    """
    with file_errors("read", path):
        folder = path if path.is_dir() else path.parent
        with _reading_lock(folder):
            for _ in range(_ATTEMPTS):
                before = _versions(folder)
                try:
                    result = read(_in_whole_copy(path, folder))
                except (BertjaxError, OSError):
                    if _versions(folder) == before:
                        raise
                    continue
                if _versions(folder) == before:
                    return result
    raise BertjaxError(f"{folder} was saved again each of the {_ATTEMPTS} times that it was read; try again later")


def _reading_lock(folder: Path) -> AbstractContextManager[object]:
    if storage.is_remote(folder) or not os.access(folder, os.R_OK):
        return nullcontext()
    return lock(folder, shared=True)


def _versions(folder: Path) -> list[object]:
    """Return values that every save changes, since a config is the first file to go and the last to come."""
    whole = whole_copy(folder)
    return [whole, *(storage.version_of(whole / name) for name in _CONFIGS)]


def _in_whole_copy(path: Path, folder: Path) -> Path:
    """Return what stands for `path`, which is the folder or a file in it, in the folder's whole copy."""
    whole = whole_copy(folder)
    if whole == folder:
        return path
    notice(f"a save to {folder} has not finished, so the model is read from {whole}; saving it again mends that")
    return whole if path == folder else whole / path.name


@contextmanager
def staged_folder(folder: Path, replaced: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder to write to. If the block succeeds, its files replace those that match `replaced`."""
    folder = storage.as_path(folder)
    with file_errors("write", folder):
        _check_is_a_model(folder, replaced)
        stage = _staged_in_bucket if storage.is_remote(folder) else _staged_on_disk
        with stage(folder, replaced) as draft:
            yield draft


def _check_is_a_model(folder: Path, replaced: Collection[str]) -> None:
    """Refuse to replace a config.json or a vocab.txt that has no weights beside it, as that is the user's own."""
    names = files_matching(whole_copy(folder), replaced)
    has_weights = any(Path(name).suffix not in _NOT_WEIGHTS for name in names)
    if names and not has_weights and "bertjax.json" not in names:
        raise BertjaxError(
            f"{folder} has no model to replace, so its {some(sorted(names))} would be lost; "
            "move them away, or choose another folder"
        )


def _is_config(name: str) -> bool:
    return name in _CONFIGS


@contextmanager
def _staged_on_disk(folder: Path, replaced: Collection[str]) -> Iterator[Path]:
    folder = folder.resolve()
    # A folder that exists may be a mount point, and a rename does not cross file systems.
    beside = folder / "model" if folder.exists() else folder
    with drafts.draft_of(beside) as draft:
        draft.mkdir()
        yield draft
        drafts.flush(draft)
        if not folder.exists():
            draft.replace(folder)
            return
        with lock(folder):
            if (folder / _PENDING).exists():
                _install(folder / _PENDING, folder, replaced, draft.with_name("earlier"))
            _install(draft, folder, replaced, draft.with_name("own"))


def _install(source: Path, folder: Path, replaced: Collection[str], scratch: Path) -> None:
    """Make `source` the folder's pending copy, move the old files to `scratch`, and move links to the new ones in."""
    pending = folder / _PENDING
    incoming = sorted(storage.sizes_in(source), key=_is_config)
    shutil.copytree(source, scratch / "copy", copy_function=_link_or_copy)
    for name in incoming:
        drafts.keep_access(folder / name, scratch / "copy" / name)
    overwritten = {name for name in incoming if not (folder / name).is_dir()}
    outgoing = sorted(files_matching(folder, replaced) | overwritten, key=_is_config, reverse=True)

    moves = []
    if source != pending:
        moves.append((source, pending))
    moves += [(folder / name, scratch / f"old-{index}") for index, name in enumerate(outgoing)]
    moves += [(scratch / "copy" / name, folder / name) for name in incoming]
    moves.append((pending, scratch / "done"))
    _rename_all(moves)

    for name in outgoing:
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it still has files
                (folder / parent).rmdir()


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the renames, or after a failure none."""
    started = []
    try:
        for source, target in moves:
            if os.path.lexists(source):
                target.parent.mkdir(parents=True, exist_ok=True)
                started.append((source, target))
                source.replace(target)
    except BaseException:
        for source, target in reversed(started):
            if os.path.lexists(target) and not source.is_file():  # else that rename never happened
                target.replace(source)
        raise


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, target)


@contextmanager
def _staged_in_bucket(folder: Path, replaced: Collection[str]) -> Iterator[Path]:
    upload = folder / _UPLOAD
    with storage.scratch_for(folder) as draft:
        draft.mkdir()
        yield draft
        with closing(Lease(folder / _LEASE, wait=True)) as lease:
            if whole_copy(folder) == upload:
                _install_upload(folder, replaced)
            storage.remove(upload)
            for name in storage.sizes_in(draft):
                storage.upload(draft / name, upload / name)
            lease.check()
            storage.write_bytes(upload / _MARKER, b"1")
            _install_upload(folder, replaced)


def _install_upload(folder: Path, replaced: Collection[str]) -> None:
    """Delete the old objects, copy the whole upload into their place, and only then delete the upload."""
    upload = folder / _UPLOAD
    incoming = storage.sizes_in(upload).keys() - {_MARKER}
    for name in sorted(files_matching(folder, replaced), key=_is_config, reverse=True):
        storage.remove(folder / name)
    for name in sorted(incoming, key=_is_config):
        storage.copy_object(upload / name, folder / name)
    storage.remove(upload / _MARKER)
    storage.remove(upload)
