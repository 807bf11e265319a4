"""Full rows of masked text: the data of pretraining.

Documents lie end to end on a ring, with a gap between neighbours as wide as one sequence's special tokens. A row is
a window on that ring, so it is always full and is found by arithmetic alone. Each epoch turns the ring, which moves
the cuts, and visits the windows in a new order.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bertjax.core.batch import Batch
from bertjax.core.errors import BertjaxError
from bertjax.core.run_config import PretrainConfig
from bertjax.core.task import Featurizer, Grid
from bertjax.data import chance
from bertjax.data.corpus import Corpus
from bertjax.data.masking import Masker
from bertjax.data.next_sentence import Span, check_corpus, make_pairs
from bertjax.data.packing import Placement, Shape, by_slot, lay_out
from bertjax.data.ragged import digest, offsets_of, ranges, round_up


class _Pieces(NamedTuple):
    """The parts of documents that fall in some windows."""

    row: np.ndarray
    slot: np.ndarray
    document: np.ndarray
    span: Span


class MaskedRows:
    def __init__(self, corpus: Corpus, featurizer: Featurizer, settings: PretrainConfig) -> None:
        if not featurizer.pack:
            raise BertjaxError("pretraining always packs its rows; remove data.pack=false")
        if settings.next_sentence:
            check_corpus(corpus, featurizer.config)
        tokenizer = featurizer.tokenizer
        self._corpus, self._length, self._has_pairs = corpus, featurizer.max_length, settings.next_sentence
        self._cls, self._sep = tokenizer.id_of(tokenizer.special.cls), tokenizer.id_of(tokenizer.special.sep)
        self._mask = Masker(tokenizer, settings)
        self._gap = 3 if self._has_pairs else 2
        self._window = self._length - self._gap
        # Two laps, so that a window may run past the end of the first.
        sizes = np.tile(np.diff(corpus.documents), 2)
        self._begins = offsets_of(sizes + self._gap)[:-1]
        self._ends = self._begins + sizes
        self._lap = int(self._begins[len(sizes) // 2])

    def __len__(self) -> int:
        return math.ceil(self._lap / self._window)

    def summary(self) -> dict[str, float]:
        corpus = self._corpus
        facts: dict[str, float] = {
            "rows": len(self),
            "documents": len(corpus.documents) - 1,
            "tokens": len(corpus.tokens),
        }
        if self._has_pairs:
            sample = self._in_order(np.arange(0, len(self), math.ceil(len(self) / 1024)))
            pairs = max(float(sample.weights["next_sentence"].sum()), 1)
            facts["random_pair_share"] = round(int(sample.targets["next_sentence"].sum()) / pairs, 3)
        return facts

    def fingerprint(self) -> str:
        return digest(*self._corpus, np.array(self._length))

    def steps_in(self, epochs: float, batch_size: int) -> int:
        return math.ceil(round(epochs * len(self) / batch_size, 6))

    def stream(self, seed: int, batch_size: int, steps: int, grid: Grid) -> Callable[[int], Batch]:
        """`batch_size` rows a step. A batch may span two epochs, so none is ever short."""
        if batch_size % grid.row_multiple:
            raise BertjaxError(
                f"train.batch_size is {batch_size} rows, which is not a multiple of the devices times "
                f"train.accumulation ({grid.row_multiple}); try {round_up(batch_size, grid.row_multiple)}"
            )
        root = chance.derive(np.array([seed], np.uint64), 0)

        @functools.lru_cache(maxsize=2)
        def window_starts(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, epoch]).permutation(len(self)) * self._window

        def batch_at(step: int) -> Batch:
            serials = np.arange(step * batch_size, (step + 1) * batch_size)
            epochs, indices = np.divmod(serials, len(self))
            starts = np.concatenate([window_starts(int(e))[indices[epochs == e]] for e in np.unique(epochs)])
            turns = chance.below(self._lap, chance.derive(root, 0), epochs)
            return self._build(starts, turns, chance.derive(chance.derive(root, 1), serials))

        return batch_at

    def sweep(self, grid: Grid) -> Iterator[tuple[Batch, np.ndarray]]:
        """Every row once, with masks that are the same in every run."""
        rows = round_up(min(max(grid.sweep_tokens // self._length, 1), len(self)), grid.row_multiple)
        for first in range(0, len(self), rows):
            indices = np.arange(first, first + rows)
            yield self._in_order(indices), np.where(indices < len(self), indices, -1)

    def _in_order(self, indices: np.ndarray) -> Batch:
        return self._build(indices * self._window, 0, chance.derive(np.zeros(1, np.uint64), indices))

    def _cut(self, starts: np.ndarray, turns: np.ndarray | int) -> _Pieces:
        low, high = (np.minimum(edge, self._lap) + turns for edge in (starts, starts + self._window))
        first = np.searchsorted(self._ends, low, "right")
        counts = np.where(high > low, np.searchsorted(self._begins, high) - first, 0)
        row, on_ring = np.repeat(np.arange(len(starts)), counts), ranges(first, counts)
        begin, end = np.maximum(self._begins[on_ring], low[row]), np.minimum(self._ends[on_ring], high[row])
        document = on_ring % (len(self._corpus.documents) - 1)
        start = self._corpus.documents[document] + begin - self._begins[on_ring]
        return _Pieces(row, ranges(0, counts), document, Span(start, end - begin))

    def _build(self, starts: np.ndarray, turns: np.ndarray | int, keys: np.ndarray) -> Batch:
        row, slot, document, first = self._cut(starts, turns)
        second = Span(first.start, np.zeros_like(first.length))
        if self._has_pairs:
            pair_keys = chance.derive(chance.derive(keys[row], 0), slot)
            first, second, is_random = make_pairs(self._corpus, document, first, pair_keys)

        # [CLS] first [SEP], and then second [SEP] where there is one.
        lengths = first.length + 2 + np.where(second.length > 0, second.length + 1, 0)
        offsets = offsets_of(lengths)
        at, second_at = offsets[:-1], offsets[:-1] + first.length + 2
        token_ids, type_ids = np.full(offsets[-1], self._sep, np.int32), np.zeros(offsets[-1], np.int32)
        token_ids[at] = self._cls
        token_ids[ranges(at + 1, first.length)] = self._corpus.tokens[ranges(*first)]
        token_ids[ranges(second_at, second.length)] = self._corpus.tokens[ranges(*second)]
        type_ids[ranges(second_at, offsets[1:] - second_at)] = 1

        placement = Placement(row, slot, at - at[np.arange(len(at)) - slot])
        shape = Shape(len(starts), self._length, self._length // (self._gap + 1))
        batch = lay_out(token_ids, type_ids, lengths, placement, shape)
        if self._has_pairs:
            batch = batch._replace(
                targets={"next_sentence": by_slot(is_random.astype(np.int32), placement, shape)},
                weights={"next_sentence": by_slot((second.length > 0).astype(np.float32), placement, shape)},
            )
        return self._mask(batch, chance.derive(keys, 1))
