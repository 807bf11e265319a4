"""Fine-tuning data that streams from prepared shards, of which only a few are in memory."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Batch
from bertjax.core.task import Grid
from bertjax.data.example_shards import ExampleFolder
from bertjax.data.joining import join
from bertjax.data.order import Order
from bertjax.data.packing import Placement, Shape
from bertjax.data.ragged import digest, offsets_of, ranges
from bertjax.data.sequences import Sequences
from bertjax.data.stream import Extent, Lengths, Stream, stream_of

_STEPS_AHEAD = 32


class Prepared:
    """Each folder is a source. Examples are numbered through all their shards."""

    def __init__(self, folders: Sequence[ExampleFolder], packed: bool, by_source: bool) -> None:
        self._shards = [shard for folder in folders for shard in folder.shards]
        self._first_shards = [folder.shards[0] for folder in folders]
        self._entries = entries = [shard.entry for shard in self._shards]
        self._starts = offsets_of(np.array([entry.examples for entry in entries]))
        self._order = Order([[shard.entry.examples for shard in folder.shards] for folder in folders], by_source)
        self.extent = Extent(
            min(entry.shortest for entry in entries),
            max(entry.longest for entry in entries),
            max(entry.largest_group for entry in entries),
            entries[0].grouped,
            packed,
        )
        self._reader = ThreadPoolExecutor(1, "bertjax-shards")
        self._keep(1)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def summary(self) -> dict[str, float]:
        records = sum(entry.records for entry in self._entries)
        windows = {"windows": len(self)} if len(self) > records else {}
        return {"examples": records, **windows, "truncated": sum(entry.truncated for entry in self._entries)}

    def fingerprint(self) -> str:
        parts = [np.frombuffer(entry.fingerprint.encode(), np.uint8) for entry in self._entries]
        return digest(*parts, np.array([len(blocks) for blocks in self._order.blocks]))

    def steps_in(self, epochs: float, batch_size: int) -> int:
        return self._order.steps_in(epochs, batch_size)

    def stream(self, seed: int, batch_size: int, steps: int, grid: Grid) -> Stream:
        self._keep(2 * self._order.blocks_in_use(batch_size))
        choose = self._order.chooser(seed, batch_size)
        stream = stream_of(self, choose, batch_size, steps, grid)
        ahead = min(max(min(entry.examples for entry in self._entries) // batch_size // 2, 1), _STEPS_AHEAD)

        def batch_at(step: int) -> Batch:
            batch = stream(step)
            for shard, _ in self._by_shard(choose(step + ahead)):
                self._reading(shard)
            return batch

        return dataclasses.replace(stream, batch_at=batch_at)

    def sweep(self, grid: Grid) -> NoReturn:
        raise BertjaxError("prepared examples are for training; evaluate on the files themselves")

    def shards(self) -> Iterator[Sequences]:
        return (shard.read() for shard in self._shards)

    def first_shards(self) -> Iterator[Sequences]:
        """Read the first shard of each folder."""
        return (shard.read() for shard in self._first_shards)

    def most_sequences(self, batch_size: int) -> int:
        return min(batch_size, len(self)) * self.extent.largest_group

    def lengths_of(self, examples: np.ndarray) -> Lengths:
        tokens, sizes = [], []
        for shard, own in self._by_shard(examples):
            lengths, edges = self._lengths(shard)
            sizes.append(lengths.sizes[own])
            tokens.append(lengths.tokens[ranges(edges[own], sizes[-1])])
        return Lengths(np.concatenate(tokens), np.concatenate(sizes))

    def batch_of(self, examples: np.ndarray, placement: Placement, shape: Shape, grid: Grid) -> Batch:
        shards = [(self._reading(shard).result(), own) for shard, own in self._by_shard(examples)]
        joined = join([data.take(data.sequences_of(own)) for data, own in shards])
        return joined.collate(np.arange(len(joined.lengths)), placement, shape, grid)[0]

    def _by_shard(self, examples: np.ndarray) -> list[tuple[int, np.ndarray]]:
        shards = np.searchsorted(self._starts, examples, "right") - 1
        return [(shard, examples[shards == shard] - self._starts[shard]) for shard in np.unique(shards).tolist()]

    def _keep(self, count: int) -> None:
        """Hold so many shards. Planning looks far ahead, and reads only their lengths."""
        shards, reader = self._shards, self._reader

        def lengths(shard: int) -> tuple[Lengths, np.ndarray]:
            found = shards[shard].lengths()
            return found, offsets_of(found.sizes)

        self._lengths = functools.lru_cache(2 * count)(lengths)
        self._reading: Callable[[int], Future[Sequences]] = functools.lru_cache(count)(
            lambda shard: reader.submit(shards[shard].read)
        )
