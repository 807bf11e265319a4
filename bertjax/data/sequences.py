"""Tokenized examples, packed into rows: the data of fine-tuning and prediction."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bertjax.core.batch import Batch
from bertjax.core.errors import BertjaxError
from bertjax.core.task import Featurizer, Grid, Record
from bertjax.data.packing import Placement, Shape, bucket_for, by_slot, choose_buckets, lay_out, pack
from bertjax.data.ragged import digest, offsets_of, ranges, round_up

_SHORTEST_ROW = 64  # anything less leaves the packer little choice
_STEPS_SAMPLED = 1000  # to choose row buckets; the same on every host and after a resume
_ENCODE_AT_ONCE = 8192


@dataclass(frozen=True, eq=False)
class Sequences:
    token_ids: np.ndarray
    """Every sequence, end to end"""
    type_ids: np.ndarray
    lengths: np.ndarray
    targets: Mapping[str, np.ndarray] = field(default_factory=dict)
    """One entry a sequence, by the name of the loss"""
    masked_offsets: np.ndarray | None = None
    """The one position in each sequence that the masked-LM head predicts"""
    truncated: int = 0
    packed: bool = True

    @classmethod
    def encode(cls, records: Sequence[Record], featurizer: Featurizer) -> Self:
        tokens, types, lengths, truncated = [], [], [], 0
        for first in range(0, len(records), _ENCODE_AT_ONCE):
            texts = [record.text for record in records[first : first + _ENCODE_AT_ONCE]]
            encodings = featurizer.tokenizer.encode_batch(texts, featurizer.max_length)
            tokens.append(np.fromiter(itertools.chain.from_iterable(one.ids for one in encodings), np.int32))
            types.append(np.fromiter(itertools.chain.from_iterable(one.type_ids for one in encodings), np.int8))
            lengths.append(np.array([len(one) for one in encodings]))
            truncated += sum(bool(one.overflowing) for one in encodings)
        type_ids = np.concatenate(types)
        if 0 < featurizer.config.type_vocab_size <= type_ids.max():
            raise BertjaxError("the model has a single token type, so it cannot take pairs of texts")
        return cls(
            np.concatenate(tokens), type_ids, np.concatenate(lengths), truncated=truncated, packed=featurizer.pack
        )

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    def take(self, indices: np.ndarray) -> Self:
        tokens = ranges(self.offsets[indices], self.lengths[indices])
        return dataclasses.replace(
            self,
            token_ids=self.token_ids[tokens],
            type_ids=self.type_ids[tokens],
            lengths=self.lengths[indices],
            targets={name: values[indices] for name, values in self.targets.items()},
            masked_offsets=None if self.masked_offsets is None else self.masked_offsets[indices],
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def summary(self) -> dict[str, float]:
        return {"examples": len(self), "truncated": self.truncated}

    def fingerprint(self) -> str:
        return digest(self.token_ids, self.type_ids, self.lengths, *self.targets.values())

    def steps_in(self, epochs: float, batch_size: int) -> int:
        return math.ceil(round(epochs * math.ceil(len(self) / batch_size), 6))

    def stream(self, seed: int, batch_size: int, steps: int, grid: Grid) -> Callable[[int], Batch]:
        """`batch_size` examples a step, shuffled each epoch. An epoch's last batch is smaller, as in other trainers."""
        length = round_up(self._least_row_length(), math.lcm(8, grid.length_multiple))
        slots = min(length // int(self.lengths.min()), batch_size) if self.packed else 1
        steps_per_epoch = self.steps_in(1, batch_size)

        @functools.lru_cache(maxsize=1)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, epoch]).permutation(len(self))

        def plan(step: int) -> tuple[np.ndarray, Placement]:
            epoch, index = divmod(step, steps_per_epoch)
            examples = order(epoch)[index * batch_size : (index + 1) * batch_size]
            return examples, pack(self.lengths[examples], length, slots)

        buckets = choose_buckets([plan(step)[1].rows for step in range(min(steps, _STEPS_SAMPLED))], grid.row_multiple)

        def batch_at(step: int) -> Batch:
            examples, placement = plan(step)
            return self.take(examples)._collate(placement, Shape(bucket_for(placement.rows, buckets), length, slots))

        return batch_at

    def sweep(self, grid: Grid) -> Iterator[tuple[Batch, np.ndarray]]:
        # Shapes come from short ladders, so that calls of any size share a few compiled programs.
        length = round_up(bucket_for(self._least_row_length(), [16]), grid.length_multiple)
        slots = length // 4 if self.packed else 1
        placement = pack(self.lengths, length, slots)
        most_rows = round_up(max(grid.sweep_tokens // length, 1), grid.row_multiple)
        rows = grid.row_multiple
        while rows < min(placement.rows, most_rows):
            rows = min(4 * rows, most_rows)
        by_row = np.argsort(placement.row, kind="stable")
        cuts = np.searchsorted(placement.row[by_row], np.arange(rows, placement.rows, rows))
        shape = Shape(rows, length, slots)
        for examples in np.split(by_row, cuts):
            part = Placement(placement.row[examples] % rows, placement.slot[examples], placement.start[examples])
            yield self.take(examples)._collate(part, shape), by_slot(examples, part, shape, empty=-1)

    def _least_row_length(self) -> int:
        return max(int(self.lengths.max()), _SHORTEST_ROW if self.packed else 0)

    def _collate(self, placement: Placement, shape: Shape) -> Batch:
        batch = lay_out(self.token_ids, self.type_ids, self.lengths, placement, shape)
        if self.masked_offsets is not None:
            positions = (placement.start + self.masked_offsets).astype(np.int32)
            batch = batch._replace(masked_positions=by_slot(positions, placement, shape))
        is_real = by_slot(np.ones(len(self), np.float32), placement, shape)
        return batch._replace(
            targets={name: by_slot(values, placement, shape) for name, values in self.targets.items()},
            weights=dict.fromkeys(self.targets, is_real),
        )
