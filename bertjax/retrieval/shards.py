"""An embedded corpus: a folder of shards, and a manifest of what made them. docs/formats.md specifies it."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.base import storage
from bertjax.base.errors import BertjaxError, about, reported_as, some
from bertjax.base.files import file_errors, write_file
from bertjax.base.shard_store import Document, ShardFormat, ShardStore, receipt_file
from bertjax.retrieval.quantize import quantize

VERSION = 1
MANIFEST = "vectors.json"
_AGAIN = "run the same `bertjax embed` again"


def _settings_in(manifest: Document) -> Document:
    if not isinstance(manifest.get("settings"), dict):
        raise BertjaxError(f"{MANIFEST} is damaged: it has no settings")
    return manifest["settings"]


FORMAT = ShardFormat(VERSION, MANIFEST, MANIFEST, _settings_in, mismatch="has shards that differ in")


class Shard(NamedTuple):
    """The ids and vectors of consecutive texts."""

    ids: list[str]
    vectors: np.ndarray
    scales: np.ndarray | None
    """Only int8 vectors have scales, which are as `quantize` gives them."""


class Place(NamedTuple):
    """A shard's input file, and its number among that file's shards."""

    file: int
    number: int

    @property
    def name(self) -> str:
        return f"{self.file:05}-{self.number:05}.npz"


def read_shards(folder: storage.PathName) -> Iterator[Shard]:
    """Read what `bertjax embed` wrote to a folder, a shard at a time and in the input's order.

    Args:
        folder: A path on a disk, or a `gs://` name.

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
    store = ShardStore(path, FORMAT)
    manifest = store.read_manifest()
    with about(path):
        shards = ShardFolder(path, _settings_in(manifest))
    if manifest.get("counts") is None:
        raise BertjaxError(f"{path} is not finished; {_AGAIN}")
    with reported_as(f"{path / MANIFEST} is damaged"):
        places = [place for file, count in enumerate(manifest["counts"]) for place in shards.places(file, count)]
    names = store.names()
    missing = [place.name for place in places if place.name not in names]
    if missing:
        raise BertjaxError(f"{path} lacks {some(missing)}; {_AGAIN}")
    return map(shards.read, places)


@dataclass(frozen=True)
class ShardFolder:
    """The shards of one embedded corpus. Each appears whole or not at all, so one that is there is finished."""

    path: Path
    settings: dict[str, Any]
    """These are all that the shards depend on."""

    @property
    def store(self) -> ShardStore:
        return ShardStore(self.path, FORMAT)

    def claim(self) -> None:
        """Go on with shards that were made from the same things. Where there are none, start anew."""
        plan = {"settings": self.settings, "counts": None}
        if finished_shards(self.store):
            self.store.claim(plan)
        else:
            self.store.restart(plan)

    def finish(self, counts: Sequence[int]) -> None:
        """Mark the folder as finished, with each input file's count of texts."""
        self.store.finish({"settings": self.settings, "counts": counts})

    def places(self, file: int, count: int) -> list[Place]:
        """List the shards of an input file that has `count` texts."""
        shard_count = -(-count // self.settings["shard_size"])
        return [Place(file, number) for number in range(shard_count)]

    def commit_count(self, file: int, count: int) -> None:
        """Record a file's count of texts, so that it need not be parsed again once its shards are all there."""
        self.store.commit(f"{file:05}", {"count": count})

    def committed_count(self, file: int) -> int | None:
        """Return a file's count of texts, if an earlier attempt read to its end."""
        name = f"{file:05}"
        if not self.store.has(receipt_file(name)):
            return None
        return self.store.read_receipt(name).get("count")

    def write(self, place: Place, ids: Sequence[str], vectors: Sequence[np.ndarray]) -> None:
        """Quantize the vectors, and write them as a shard."""
        quantized = quantize(vectors, self.settings["precision"])._asdict()
        arrays = {name: array for name, array in quantized.items() if array is not None}
        content = io.BytesIO()
        np.savez(content, ids=np.frombuffer(json.dumps(ids).encode(), np.uint8), stamp=self._stamp(place), **arrays)
        write_file(self.path / place.name, content.getvalue())

    def read(self, place: Place) -> Shard:
        """Read a shard, and check that it belongs at this place in this folder."""
        path = self.path / place.name
        remedy = f"delete it and {_AGAIN}"
        with file_errors("read", path):
            content = io.BytesIO(path.read_bytes())
        with reported_as(f"{path} is damaged; {remedy}"), np.load(content) as arrays:
            if arrays["stamp"].item() != self._stamp(place):
                raise BertjaxError(f"{path} is from another folder, or was renamed; {remedy}")
            return Shard(json.loads(arrays["ids"].tobytes()), arrays["vectors"], arrays.get("scales"))

    def _stamp(self, place: Place) -> str:
        return fingerprint([self.settings, place])


def fingerprint(values: Any) -> str:
    """Return a short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def finished_shards(store: ShardStore) -> set[str]:
    """Return the names of the shards that are there."""
    return {name for name in store.names() if name.endswith(".npz")}


def prompt_of(folder: Path) -> str | None:
    """Return the prompt that this folder's shards were made with, if it has any shards."""
    store = ShardStore(folder, FORMAT)
    if not finished_shards(store) or not store.has(MANIFEST):
        return None
    with about(folder):
        return _settings_in(store.read_manifest()).get("prompt")
