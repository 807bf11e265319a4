"""Replacing a model's files in a folder that stays where it is, since it may be a mount point or a working directory.

Several renames are not one step. So a whole copy of the new files waits in a hidden folder until the last is done:
a failure undoes the renames, and after a kill, readers take that copy and the next writer finishes the work.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from bertjax.base import bucket_folders, drafts, storage
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import file_errors
from bertjax.base.locks import lock
from bertjax.base.notices import notice
from bertjax.base.replaced import CONFIGS, files_matching, has_weights, is_config

_PENDING = ".bertjax-pending"
_ATTEMPTS = 5

Result = TypeVar("Result")


def is_hidden(name: str) -> bool:
    """Whether this path inside a folder is part of a save that is under way, or was cut short."""
    first = name.partition("/")[0]
    return first.startswith(".bertjax-") or drafts.is_draft(first)


def whole_copy(folder: Path) -> Path:
    """Where to read the folder's model from."""
    if storage.is_remote(folder):
        return bucket_folders.whole_copy(folder)
    return folder / _PENDING if (folder / _PENDING).is_dir() else folder


def contents(folder: Path) -> set[str]:
    """The folder's names, as they are once a replacement is finished. A new disk counts as empty."""
    names = {name for one in {folder, whole_copy(folder)} for name in storage.names_in(one)}
    return {name for name in names if not is_hidden(name) and name != "lost+found"}


def read_one_model(path: Path, read: Callable[[Path], Result]) -> Result:
    """What `read` makes of a model's folder or file, with every file of the same save.

    On a disk a writer waits for it. Where locks do not reach, as in a bucket, it starts again if a save came between.
    """
    with file_errors("read", path):
        folder = path if path.is_dir() else path.parent
        can_lock = not storage.is_remote(folder) and os.access(folder, os.R_OK)
        with lock(folder, shared=True) if can_lock else nullcontext():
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


def _versions(folder: Path) -> list[object]:
    """A config is the first file to go and the last to come, so no save leaves these as they were."""
    whole = whole_copy(folder)
    return [whole, *(storage.version_of(whole / name) for name in CONFIGS)]


def _in_whole_copy(path: Path, folder: Path) -> Path:
    whole = whole_copy(folder)
    if whole == folder:
        return path
    notice(f"a save to {folder} has not finished, so the model is read from {whole}; saving it again mends that")
    return whole if path == folder else whole / path.name


@contextmanager
def staged_folder(folder: Path, replaced: Collection[str]) -> Iterator[Path]:
    """An empty folder to write to. If the block succeeds, its files take the place of those that match `replaced`."""
    folder = storage.as_path(folder)
    with file_errors("write", folder):
        _check_is_a_model(folder, replaced)
        if storage.is_remote(folder):
            with storage.scratch_for(folder) as draft:
                draft.mkdir()
                yield draft
                bucket_folders.replace(folder, draft, replaced)
            return
        folder = folder.resolve()
        with drafts.draft_of(folder / "model" if folder.exists() else folder) as draft:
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


def _check_is_a_model(folder: Path, replaced: Collection[str]) -> None:
    """A config.json or a vocab.txt with no weights beside it is the user's own."""
    found = files_matching(whole_copy(folder), replaced)
    if found and not has_weights(found) and "bertjax.json" not in found:
        raise BertjaxError(
            f"{folder} has no model to replace, so its {some(sorted(found))} would be lost; "
            "move them away, or choose another folder"
        )


def _install(source: Path, folder: Path, replaced: Collection[str], scratch: Path) -> None:
    pending = folder / _PENDING
    names = sorted(storage.sizes_in(source), key=is_config)
    shutil.copytree(source, scratch / "copy", copy_function=_link_or_copy)
    for name in names:
        drafts.keep_access(folder / name, scratch / "copy" / name)
    old = files_matching(folder, replaced) | {name for name in names if not (folder / name).is_dir()}
    # Other programs know a model by its config, which is absent for as long as the files are mixed.
    outgoing = sorted(old, key=is_config, reverse=True)
    moves = [] if source == pending else [(source, pending)]
    moves += [(folder / name, scratch / f"old-{index}") for index, name in enumerate(outgoing)]
    moves += [(scratch / "copy" / name, folder / name) for name in names]
    _rename_all([*moves, (pending, scratch / "done")])
    for name in outgoing:
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it still has files
                (folder / parent).rmdir()


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """All of them, or after a failure none."""
    started = []
    try:
        for here, there in moves:
            if os.path.lexists(here):
                there.parent.mkdir(parents=True, exist_ok=True)
                started.append((here, there))
                here.replace(there)
    except BaseException:
        for here, there in reversed(started):
            if os.path.lexists(there) and not here.is_file():  # else that rename never happened
                there.replace(here)
        raise


def _link_or_copy(source: str, to: str) -> None:
    try:
        os.link(source, to)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, to)
