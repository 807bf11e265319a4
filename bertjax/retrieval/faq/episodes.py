"""Labelled questions, drawn as episodes: a few labels a step, and a few examples of each."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bertjax.core.batch import Batch
from bertjax.core.task import Grid, Record
from bertjax.data.ragged import digest, offsets_of
from bertjax.data.sequences import Sequences
from bertjax.data.stream import Shortfall, Stream, stream_of


class EpisodeShape(NamedTuple):
    """An episode is a table with a row for each label: its support examples, and then its queries."""

    ways: int
    shots: int
    queries: int


@dataclass(frozen=True, eq=False)
class Episodes:
    """A batch's targets are each slot's `cell` in the table, or -1, and the `columns` of its tokens in the row."""

    sequences: Sequences
    classes: np.ndarray
    shape: EpisodeShape
    scores_support: bool = False
    """Whether every example that has another of its label counts in the loss, and not just the queries"""
    support: int = 0
    """In evaluation, how many examples at the start are the support set for the others"""

    def __len__(self) -> int:
        return len(self.classes) - self.support

    @property
    def records(self) -> Sequence[Record]:
        return self.sequences.records[self.support :]

    def summary(self) -> dict[str, float]:
        labels = len(np.unique(self.classes[self.support :]))
        return {"examples": len(self), "labels": labels, "truncated": self.sequences.truncated}

    def fingerprint(self) -> str:
        return digest(self.sequences.token_ids, self.sequences.lengths, self.classes)

    def steps_in(self, epochs: float, batch_size: int) -> int:
        taken = np.minimum(np.bincount(self.classes), self.shape.shots + self.shape.queries)
        return math.ceil(round(epochs * len(self) / (self.shape.ways * taken.mean()), 6))

    def sweep(self, grid: Grid) -> Iterator[tuple[Batch, np.ndarray]]:
        return self.sequences.sweep(grid)

    def take(self, indices: np.ndarray) -> Self:
        """These of the training examples. To train on, they must have every label."""
        sequences = dataclasses.replace(self.sequences.take(indices), owners=None, records=())
        return dataclasses.replace(self, sequences=sequences, classes=self.classes[indices])

    def draw(self, seed: int, step: int) -> np.ndarray:
        """The step's table of examples. A label with too few leaves cells at -1, but has a query if it has two."""
        ways, shots, queries = self.shape
        rng, table = np.random.default_rng([seed, step]), np.full((ways, shots + queries), -1)
        for row, label in zip(table, rng.choice(len(self._members), ways, replace=False), strict=True):
            members = self._members[label]
            drawn = rng.choice(members, min(len(members), len(row)), replace=False)
            shown = max(min(shots, len(drawn) - 1), 1)
            row[:shown], row[shots : shots + len(drawn) - shown] = drawn[:shown], drawn[shown:]
        return table

    def stream(self, seed: int, batch_size: int, steps: int, grid: Grid) -> Stream:
        """An episode a step. Its shape, and not `batch_size`, says how many examples that is."""
        ways, shots, queries = self.shape
        numbered = dataclasses.replace(self.sequences, targets={"example": np.arange(len(self.classes))})
        draw = functools.lru_cache(maxsize=1)(functools.partial(self.draw, seed))
        rows_at = stream_of(numbered, lambda step: draw(step)[draw(step) >= 0], ways * (shots + queries), steps, grid)
        longest = self.sequences.lengths.max()

        def batch_at(step: int) -> Batch:
            batch, table = rows_at(step), draw(step)
            examples, is_real = batch.targets["example"], batch.weights["example"] > 0
            offsets = np.arange(min(longest, batch.token_ids.shape[1]))
            order = np.argsort(table, axis=None)
            cells = order[np.searchsorted(table.ravel(), examples, sorter=order).clip(max=table.size - 1)]
            way, place = np.divmod(cells, shots + queries)
            counts = is_real & (table[way, shots] >= 0) & (self.scores_support | (place >= shots))
            is_token = is_real[..., None] & (offsets < self.sequences.lengths[examples][..., None])
            targets = {
                "cell": np.where(is_real, cells, -1),
                "columns": np.where(is_token, batch.starts[..., None] + offsets, -1),
            }
            return batch._replace(
                targets={name: values.astype(np.int32) for name, values in targets.items()},
                weights={"faq": counts.astype(np.float32)},
            )

        return Stream(batch_at, rows_at.shape_at, rows_at.shortfall and self._in_ways(rows_at.shortfall))

    def _in_ways(self, shortfall: Shortfall) -> Shortfall:
        ways = shortfall.room // (self.shape.shots + self.shape.queries)
        return shortfall._replace(setting=f"faq.ways={ways}" if self.shape.ways < ways <= len(self._members) else None)

    @functools.cached_property
    def _members(self) -> list[np.ndarray]:
        return np.split(np.argsort(self.classes, kind="stable"), offsets_of(np.bincount(self.classes))[1:-1])


def padded(values: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs that lie end to end, as rows filled up with zeros, and the mask of what is not filling."""
    mask = np.arange(width) < lengths[:, None]
    rows = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    rows[mask] = values
    return rows, mask
