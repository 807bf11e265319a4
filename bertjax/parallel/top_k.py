"""Exact top-k by inner product. The corpus passes through the devices in chunks, each split over them by rows."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bertjax.core.batch import Array
from bertjax.parallel import transfer
from bertjax.parallel.mesh import BY_ROWS, WHOLE

_QUERIES_AT_ONCE = 4096  # With a chunk's rows, that is 128 MiB of scores on a device.
_LEAST_ROWS = 128


class Best(NamedTuple):
    """The top results along the last axis. The highest score comes first, and of equal scores the earliest position."""

    scores: Array
    positions: Array


def best(scores: np.ndarray, k: int) -> Best:
    """Return the top `k` of scores that are on the host already."""
    positions = np.argsort(-scores, kind="stable")[..., :k]
    return Best(np.take_along_axis(scores, positions, -1), positions)


@dataclass(frozen=True, eq=False)
class Scanner:
    """A corpus of vectors, ready to be searched on a mesh."""

    vectors: np.ndarray
    mesh: Mesh
    chunk_rows: int = 8192
    """How many of a chunk's rows each device takes."""
    resident_bytes: int = 1 << 30
    """A corpus that takes no more of each device stays there between searches."""

    def top_k(self, queries: np.ndarray, k: int) -> Best:
        """Return the best vectors for each query, as `[queries, k]`, or fewer columns if the corpus is smaller."""
        k = min(k, len(self.vectors))
        results = Best(np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int32))
        if not k:
            return results
        for first in range(0, len(queries), _QUERIES_AT_ONCE):
            block = slice(first, first + _QUERIES_AT_ONCE)
            results.scores[block], results.positions[block] = self._scan(queries[block], k)
        return results

    def _scan(self, queries: np.ndarray, k: int) -> Best:
        """Pass the whole corpus by these queries, and merge the best of every device."""
        placed = transfer.replicate(_padded(queries, _power_of_two(len(queries))), self.mesh)
        shape = self.mesh.size, len(placed), _power_of_two(k)
        kept = transfer.place_rows(Best(np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int32)), self.mesh)
        for chunk in self._resident or self._chunks():
            # The wait keeps the host from sending the whole corpus ahead.
            kept = _step(self.mesh)(jax.block_until_ready(kept), placed, *chunk)
        scores, positions = (np.hstack(part)[: len(queries)] for part in jax.device_get(kept))
        order = np.lexsort((positions, -scores))[:, :k]
        return Best(np.take_along_axis(scores, order, 1), np.take_along_axis(positions, order, 1))

    @functools.cached_property
    def _resident(self) -> list[tuple[jax.Array, jax.Array]]:
        """The chunks that stay on the devices, which are none if the corpus is too large."""
        if self.vectors.nbytes > self.resident_bytes * self.mesh.size:
            return []
        return list(self._chunks())

    def _chunks(self) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Place each chunk's vectors on the devices, with their positions, which are -1 for padding."""
        count = len(self.vectors)
        devices = self.mesh.size
        rows_per_device = max(_power_of_two(math.ceil(count / devices)), _LEAST_ROWS)
        size = devices * min(self.chunk_rows, rows_per_device)
        for first in range(0, count, size):
            positions = np.arange(first, first + size, dtype=np.int32)
            chunk = _padded(self.vectors[first : first + size], size), np.where(positions < count, positions, -1)
            yield transfer.place_rows(chunk, self.mesh)


@functools.cache
def _step(mesh: Mesh) -> Callable[..., Best]:
    """Return the program for one chunk. Each device keeps the best of its own rows, so they exchange nothing."""

    def step(kept: Best, queries: Array, vectors: Array, positions: Array) -> Best:
        k = kept.scores.shape[-1]
        scores = jnp.where(positions >= 0, jnp.dot(queries, vectors.T, precision="highest"), -jnp.inf)
        scores, rows = jax.lax.top_k(scores[None], min(k, len(vectors)))
        scores, picks = jax.lax.top_k(jnp.dstack([kept.scores, scores]), k)  # It prefers the earlier of equals.
        return Best(scores, jnp.take_along_axis(jnp.dstack([kept.positions, positions[rows]]), picks, -1))

    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(BY_ROWS, WHOLE, BY_ROWS, BY_ROWS), out_specs=BY_ROWS))


def _power_of_two(count: int) -> int:
    """Round a size up, so that few programs are compiled."""
    return 1 << (count - 1).bit_length()


def _padded(rows: np.ndarray, count: int) -> np.ndarray:
    if len(rows) == count:
        return rows
    return np.pad(rows, ((0, count - len(rows)), (0, 0)))
