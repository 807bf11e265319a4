"""Which checkpoints a folder has, and which may be deleted. Only the leader keeps track.

One rule holds on a disk and in a bucket: a checkpoint counts once its marker is there, which is written last and
deleted first.
"""

import contextlib
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_version, file_errors, read_json, read_optional_json, write_json
from bertjax.base.notices import notice
from bertjax.training.run_record import VERSION, RunRecord, written_steps

ARRAYS, MARKER = "default", "checkpoint.json"
_ORBAX_NOTES = _VERSION_1_MARKER = "_CHECKPOINT_METADATA"


def complete_steps(folder: Path) -> list[int]:
    with file_errors("read", folder):
        steps = [int(name) for name in storage.names_in(folder) if name.isdecimal() and name == str(int(name))]
        return sorted(step for step in steps if {MARKER, _VERSION_1_MARKER} & {*storage.names_in(folder / str(step))})


def read_marker(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / MARKER).exists() and (checkpoint / _VERSION_1_MARKER).exists():
        return {}
    marker = read_json(checkpoint / MARKER)
    check_version(checkpoint / MARKER, marker.get("version"), VERSION)
    found = _sizes(checkpoint)
    if wrong := [name for name, size in marker["sizes"].items() if found.get(name) != size]:
        raise BertjaxError(f"{ARRAYS}/{wrong[0]} is missing or cut short")
    return marker


def _sizes(checkpoint: Path) -> dict[str, int]:
    sizes = storage.sizes_in(checkpoint / ARRAYS)
    return {name: size for name, size in sizes.items() if name not in (_ORBAX_NOTES, "commit_success.txt")}


class CheckpointFolder:
    def __init__(self, path: Path, description: Mapping[str, Any]) -> None:
        self.path, self.complete = path, complete_steps(path)
        with file_errors("write", path):
            self._record = RunRecord(path, description, bool(self.complete))
        self.keep_only(self.complete)

    def description_at(self, step: int) -> Mapping[str, Any]:
        """Of the run that saved this checkpoint."""
        return read_marker(self.path / str(step)).get("run", self._record.description)

    def begin(self, step: int) -> None:
        place = self.path / str(step)
        with file_errors("write", place):
            if step in self._record.written:
                self.delete(step)
            if storage.names_in(place):
                _set_aside(place)
        self._record.set_written(self._record.written | {step})

    def commit(self, step: int, marker: Mapping[str, Any]) -> None:
        """What a marker says of its arrays stays, as they may be of an earlier version."""
        place = self.path / str(step)
        write_json(place / MARKER, {**read_optional_json(place / MARKER), **marker, "sizes": _sizes(place)})

    def keep_only(self, steps: Collection[int]) -> None:
        """Delete the others that this run wrote, finished or not."""
        for step in self._record.written - set(steps):
            self.delete(step)
        self._record.set_written(self._record.written & set(steps))

    def delete(self, step: int) -> None:
        _delete(self.path / str(step))


def clear(folder: Path) -> None:
    """Leave nothing to resume from. Checkpoints that the folder's run did not write are moved, not deleted."""
    for step in written_steps(folder):
        _delete(folder / str(step))
    for step in complete_steps(folder):
        with file_errors("write", folder):
            _set_aside(folder / str(step))


def _delete(place: Path) -> None:
    """Whatever the user has put beside the arrays stays."""
    with file_errors("delete", place):
        storage.remove(place / MARKER)
        for name in storage.names_in(place):
            if name == ARRAYS or name.startswith((f"{ARRAYS}.orbax", f".{MARKER}.")):
                storage.remove(place / name)
    if not storage.is_remote(place):
        with contextlib.suppress(OSError):
            place.rmdir()


def _set_aside(place: Path) -> None:
    aside = place.with_name(f"{place.name}.set-aside-{uuid.uuid4().hex[:4]}")
    notice(f"{place} has files that this run did not write and cannot use; they are now in {aside}")
    storage.move(place, aside)
