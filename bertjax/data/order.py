"""Which examples each step takes, where they come from several sources or lie in shards."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bertjax.data.ragged import offsets_of, ranges


@dataclass(frozen=True)
class Order:
    """An epoch shuffles each source's blocks, and the examples within each block. So few blocks are in use at once."""

    blocks: Sequence[Sequence[int]]
    """For each source, the sizes of its blocks. Examples are numbered through them all."""
    by_source: bool
    """Whether a batch is of one source. Otherwise it has some of each, in proportion."""

    def steps_in(self, epochs: float, batch_size: int) -> int:
        totals = self._totals if self.by_source else [sum(self._totals)]
        return math.ceil(round(epochs * sum(math.ceil(total / batch_size) for total in totals), 6))

    def blocks_in_use(self, batch_size: int) -> int:
        """Return the most blocks that one batch can touch, or that wait for their source's next turn."""
        return sum(min(len(sizes), 1 + math.ceil(batch_size / min(sizes))) for sizes in self.blocks)

    def chooser(self, seed: int, batch_size: int) -> Callable[[int], np.ndarray]:
        steps_per_epoch = self.steps_in(1, batch_size)
        sizes = np.concatenate(self.blocks)
        starts = offsets_of(sizes)
        firsts = offsets_of(np.array([len(of_source) for of_source in self.blocks]))

        # Twice what is in use, as the loop also looks ahead.
        @functools.lru_cache(maxsize=2 * self.blocks_in_use(batch_size))
        def shuffled(epoch: int, block: int) -> np.ndarray:
            return starts[block] + np.random.default_rng([seed, epoch, 0, block]).permutation(sizes[block])

        @functools.lru_cache(maxsize=2 * len(self.blocks))
        def blocks_of(epoch: int, source: int) -> tuple[np.ndarray, np.ndarray]:
            blocks = np.random.default_rng([seed, epoch, 1, source]).permutation(
                np.arange(firsts[source], firsts[source + 1])
            )
            return blocks, offsets_of(sizes[blocks])

        @functools.lru_cache(maxsize=2)
        def turns(epoch: int) -> tuple[np.ndarray, np.ndarray]:
            """Return each step's source, and how many batches that has given before."""
            counts = np.array([math.ceil(total / batch_size) for total in self._totals])
            sources = np.random.default_rng([seed, epoch, 2]).permutation(np.arange(len(counts)).repeat(counts))
            return sources, ranges(0, counts)[sources.argsort(kind="stable").argsort()]

        def run_of(epoch: int, source: int, start: int, stop: int) -> list[np.ndarray]:
            blocks, edges = blocks_of(epoch, source)
            touched = range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges[:-1], stop))
            parts = []
            for index in touched:
                parts.append(shuffled(epoch, blocks[index])[max(start - edges[index], 0) : stop - edges[index]])
            return parts

        def choose(step: int) -> np.ndarray:
            epoch, index = divmod(step, steps_per_epoch)
            if not self.by_source:
                ends = zip(self._shares(index * batch_size), self._shares((index + 1) * batch_size), strict=True)
                parts = []
                for source, (start, stop) in enumerate(ends):
                    parts += run_of(epoch, source, start, stop)
                return np.concatenate(parts)
            source, index = (int(values[index]) for values in turns(epoch))
            return np.concatenate(run_of(epoch, source, index * batch_size, (index + 1) * batch_size))

        return choose

    @functools.cached_property
    def _totals(self) -> list[int]:
        return [sum(sizes) for sizes in self.blocks]

    def _shares(self, count: int) -> list[int]:
        """Return how many of an epoch's first so many examples each source gives."""
        shares = []
        rest = sum(self._totals)
        count = min(count, rest)
        for total in self._totals:
            shares.append(count * total // rest)
            count -= shares[-1]
            rest -= total
        return shares
