"""Shards of cells laid end to end on a ring, where a read costs the same wherever it starts."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from bertjax.data.corpus.cells import GAP, Counts
from bertjax.data.corpus.shards import ShardFile
from bertjax.data.ragged import digest, offsets_of, ranges

_THREADS = ThreadPoolExecutor(64, "bertjax-read")  # which start only when they are needed


class InMemory:
    readers = 1

    def __init__(self, cells: np.ndarray) -> None:
        self.counts = Counts.of(cells)
        self.fingerprint = digest(cells)
        self._cells = cells
        self._gaps = np.flatnonzero(cells == 0)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, int]:
        return self._cells[start:stop], int(self._gaps.searchsorted(start))


Shard = InMemory | ShardFile


class Excerpt(NamedTuple):
    """One stretch of cells a row."""

    cells: np.ndarray
    documents: np.ndarray
    """A number that the tokens of one document share, and no others on their ring."""

    def narrow(self, starts: np.ndarray, width: int) -> Self:
        """Keep `width` columns of each row, from its own start."""
        if width == self.cells.shape[1]:
            return self
        columns = starts[:, None] + np.arange(width)
        return type(self)(*(np.take_along_axis(part, columns, 1) for part in self))


class Ring:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.counts.cells]
        self.counts = Counts.total(shard.counts for shard in self.shards)
        self._sizes = np.array([shard.counts.cells for shard in self.shards])
        self._gaps_before = offsets_of(np.array([GAP * shard.counts.documents for shard in self.shards]))
        self._readers = max((shard.readers for shard in self.shards), default=1)

    def __len__(self) -> int:
        return self.counts.cells

    def read(self, starts: np.ndarray, width: int) -> Excerpt:
        """Read `width` cells from each start, going round as often as it takes."""
        starts = starts % len(self)
        edges = offsets_of(np.tile(self._sizes, width // len(self) + 2))
        first = np.searchsorted(edges, starts, "right") - 1
        counts = np.searchsorted(edges, starts + width) - first
        on_ring = ranges(first, counts)
        low = np.repeat(starts, counts)
        begin = np.maximum(low, edges[on_ring])
        end = np.minimum(low + width, edges[on_ring + 1])
        requests = np.stack([on_ring % len(self.shards), begin - edges[on_ring], end - edges[on_ring]], 1)

        groups = np.array_split(requests, self._readers)
        answers = _THREADS.map(self._read_all, groups) if len(groups) > 1 else map(self._read_all, groups)
        parts, gaps = zip(*itertools.chain.from_iterable(answers), strict=True)
        cells = np.concatenate(parts, dtype=np.int32, casting="unsafe").reshape(len(starts), width)
        gaps_before = self._gaps_before[first] + np.array(gaps)[offsets_of(counts)[:-1]]
        documents = np.cumsum(cells == 0, axis=1, dtype=np.uint32)
        documents += gaps_before.astype(np.uint32)[:, None]
        wraps = starts + width > len(self)
        documents[wraps] = (documents[wraps] - 1) % self._gaps_before[-1] + 1
        return Excerpt(cells, documents)

    def _read_all(self, requests: np.ndarray) -> list[tuple[np.ndarray, int]]:
        return [self.shards[shard].read(start, stop) for shard, start, stop in requests.tolist()]
