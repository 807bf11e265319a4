"""An embedded corpus: a folder of shards, and a manifest of what made them. docs/formats.md specifies it."""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.base import storage
from bertjax.base.errors import BertjaxError, reported_as, some
from bertjax.base.files import check_version, file_errors, read_json, write_file, write_json
from bertjax.retrieval.quantize import quantize

VERSION = 1
MANIFEST, _PROGRESS = "vectors.json", "progress"
_AGAIN = "run the same `bertjax embed` again"


class Shard(NamedTuple):
    ids: list[str]
    vectors: np.ndarray
    scales: np.ndarray | None
    """As `quantize` gives them"""


class Place(NamedTuple):
    """Which input file a shard is of, and which of that file's shards it is."""

    file: int
    number: int

    @property
    def name(self) -> str:
        return f"{self.file:05}-{self.number:05}.npz"


def read_shards(folder: storage.PathName) -> Iterator[Shard]:
    """What `bertjax embed` wrote to a folder, a shard at a time and in the input's order.

    Args:
        folder: On a disk, or a `gs://` name.

    Returns:
        Each shard's `ids`, `vectors` and `scales`, the last two as `bertjax.quantize` gives them.

    Examples:
        >>> from bertjax.cli.main import main
        >>> main(["embed", folder, "sample:faq_test.csv", "-o", "vectors/", "--precision", "int8"])
        0
        >>> [(len(ids), vectors.shape) for ids, vectors, scales in bertjax.read_shards("vectors")]
        [(24, (24, 16))]
    """
    path = storage.as_path(folder)
    settings, counts = _read_manifest(path)
    if counts is None:
        raise BertjaxError(f"{path} is not finished; {_AGAIN}")
    shards = ShardFolder(path, settings)
    with reported_as(f"{path / MANIFEST} is damaged"):
        places = [place for file, count in enumerate(counts) for place in shards.places(file, count)]
    present = shards.present()
    if missing := [place.name for place in places if place.name not in present]:
        raise BertjaxError(f"{path} lacks {some(missing)}; {_AGAIN}")
    return map(shards.read, places)


@dataclass(frozen=True)
class ShardFolder:
    """A shard appears whole or not at all, so one that is there is finished."""

    path: Path
    settings: dict[str, Any]
    """Everything that the shards depend on"""

    def check_is_ours(self) -> None:
        if (names := {name for name in self.present() if not name.startswith(".")}) and MANIFEST not in names:
            raise BertjaxError(f"{self.path} holds other files; choose a new or empty folder")

    def claim(self) -> None:
        """Go on with shards that were made from the same things. Where there are none, start anew."""
        present = self.present()
        earlier = _read_manifest(self.path)[0] if MANIFEST in present else {}
        if any(name.endswith(".npz") for name in present):
            if changed := [key for key, now in self.settings.items() if earlier.get(key) != now]:
                changes = ", ".join(f"{key} (it was {earlier.get(key)!r:.80})" for key in changed)
                raise BertjaxError(f"{self.path} has shards that differ in {changes}; choose another folder")
            return
        with file_errors("write", self.path):
            storage.remove(self.path / _PROGRESS)
        self.write_manifest(None)

    def write_manifest(self, counts: Sequence[int] | None) -> None:
        """Each input file's count of texts marks the folder as finished."""
        write_json(self.path / MANIFEST, {"version": VERSION, "settings": self.settings, "counts": counts})

    def present(self) -> set[str]:
        with file_errors("read", self.path):
            return set(storage.names_in(self.path))

    def places(self, file: int, count: int) -> list[Place]:
        return [Place(file, number) for number in range(-(-count // self.settings["shard_size"]))]

    def note_count(self, file: int, count: int) -> None:
        """So that a file whose shards are all there need not be parsed again."""
        write_json(self._receipt(file), {"count": count})

    def noted_count(self, file: int) -> int | None:
        with file_errors("read", self.path):
            return read_json(self._receipt(file)).get("count") if self._receipt(file).exists() else None

    def write(self, place: Place, ids: Sequence[str], vectors: Sequence[np.ndarray]) -> None:
        quantized = quantize(vectors, self.settings["precision"])._asdict()
        arrays = {name: array for name, array in quantized.items() if array is not None}
        content = io.BytesIO()
        np.savez(content, ids=np.frombuffer(json.dumps(ids).encode(), np.uint8), stamp=self._stamp(place), **arrays)
        write_file(self.path / place.name, content.getvalue())

    def read(self, place: Place) -> Shard:
        path, remedy = self.path / place.name, f"delete it and {_AGAIN}"
        with file_errors("read", path):
            content = io.BytesIO(path.read_bytes())
        with reported_as(f"{path} is damaged; {remedy}"), np.load(content) as arrays:
            if arrays["stamp"].item() != self._stamp(place):
                raise BertjaxError(f"{path} is from another folder, or was renamed; {remedy}")
            return Shard(json.loads(arrays["ids"].tobytes()), arrays["vectors"], arrays.get("scales"))

    def _stamp(self, place: Place) -> str:
        return fingerprint([self.settings, place])

    def _receipt(self, file: int) -> Path:
        return self.path / _PROGRESS / f"{file:05}.json"


def fingerprint(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def prompt_of(folder: Path) -> str | None:
    """The prompt that the shards in this folder were made with, if it has any."""
    names = ShardFolder(folder, {}).present()
    if MANIFEST not in names or not any(name.endswith(".npz") for name in names):
        return None
    return _read_manifest(folder)[0].get("prompt")


def _read_manifest(folder: Path) -> tuple[dict[str, Any], list[int] | None]:
    manifest = read_json(folder / MANIFEST)
    check_version(folder / MANIFEST, manifest.get("version"), VERSION)
    if not isinstance(manifest.get("settings"), Mapping):
        raise BertjaxError(f"{folder / MANIFEST} is damaged: it has no settings")
    return manifest["settings"], manifest.get("counts")
