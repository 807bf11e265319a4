"""Hard negatives: documents that a model ranks high for an anchor, and that are not known to match it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.inference.model import Model
from bertjax.parallel.top_k import best
from bertjax.readers.records import read_matches
from bertjax.retrieval.arguments import check_count
from bertjax.retrieval.encoder import rerank_scores
from bertjax.retrieval.index import Hit, SearchIndex

Pair = tuple[str, ...]
"""An anchor, its positive, and any negatives that it has already"""

_PAIRS_AT_ONCE = 4096
_HITS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Mining:
    negatives: int = 3
    min_rank: int = 1
    max_rank: int = 100
    """Ranks count from 1, among the documents that are not known to match the anchor"""
    margin: float | None = None
    """How far below the positive's score a negative's must be"""

    def __post_init__(self) -> None:
        check_count(self.negatives, "--negatives")
        check_count(self.min_rank, "--min-rank")
        if self.max_rank - self.min_rank + 1 < self.negatives:
            ranks = f"the ranks {self.min_rank} to {self.max_rank}"
            raise BertjaxError(f"{ranks} cannot hold {self.negatives} negatives; raise --max-rank")
        if self.margin is not None and not math.isfinite(self.margin):
            raise BertjaxError(f"--margin must be a number, not {self.margin}")


def read_pairs(files: Inputs, data: DataConfig) -> list[Pair]:
    records = list(read_matches(files, data, labelled=True))
    if odd := next((one for one in records if one.label != records[0].label or one.label == 0), None):
        raise BertjaxError(f"{odd.origin}: the pairs have scores, so not all match; keep those that do, with no score")
    return [tuple(record.text) for record in records]


def mine(
    index: SearchIndex, pairs: Sequence[Pair], how: Mining, judge: Model | None = None
) -> Iterator[dict[str, Any]]:
    """Each pair, as `task=embed` reads it. With a judge, ranks and the margin are by its scores."""
    partners = defaultdict[str, set[str]](set)
    for anchor, positive, *_ in pairs:
        partners[anchor] |= {anchor, positive}
        partners[positive].add(anchor)
    rows = {text: row for row, text in enumerate(index.texts)}
    for first in range(0, len(pairs), _PAIRS_AT_ONCE):
        block = pairs[first : first + _PAIRS_AT_ONCE]
        known = {anchor: partners[anchor] for anchor, *_ in block}
        ranked = _candidates(index, known, rows, how.max_rank, judge)
        limits = [math.inf] * len(block) if how.margin is None else _scores(index, block, rows, judge) - how.margin
        for (anchor, positive, *had), limit in zip(block, limits, strict=True):
            found = [text for text, score in ranked[anchor][how.min_rank - 1 :] if score < limit and text not in had]
            yield {"anchor": anchor, "positive": positive, "negatives": had + found[: how.negatives]}


def _candidates(
    index: SearchIndex, known: Mapping[str, set[str]], rows: Mapping[str, int], count: int, judge: Model | None
) -> dict[str, list[tuple[str, float]]]:
    """For each anchor, the best texts that are not known to match it, each once and with its score."""
    ranked = {}
    repeats = min(len(index) - len(rows), 10 * count)
    depths = {anchor: count + repeats + len(own) for anchor, own in known.items()}
    for anchor, hits in _search(index, depths):
        own = known[anchor]
        # A positive that the corpus lacks may be there under a title, or as a part of a longer document.
        parts = [text for text in own - {anchor, ""} if text not in rows]
        scores = {hit["text"]: hit["score"] for hit in hits if hit["text"] not in own}
        others = (one for one in scores.items() if not any(part in one[0] for part in parts))
        ranked[anchor] = list(itertools.islice(others, count))
    if judge is not None:
        texts = [[text for text, _ in ranked[anchor]] for anchor in known]
        for anchor, own_texts, logits in zip(known, texts, rerank_scores(judge, known, texts), strict=True):
            ranked[anchor] = [(own_texts[at], logit) for logit, at in zip(*best(logits, count), strict=True)]
    return ranked


def _search(index: SearchIndex, depths: Mapping[str, int]) -> Iterator[tuple[str, list[Hit]]]:
    """Each anchor's hits, to its own depth at least. One with many partners does not take the others as deep."""
    by_depth = defaultdict(list)
    for anchor, depth in depths.items():
        by_depth[1 << (depth - 1).bit_length()].append(anchor)
    for depth, anchors in by_depth.items():
        at_once = max(_HITS_AT_ONCE // depth, 1)
        for first in range(0, len(anchors), at_once):
            block = anchors[first : first + at_once]
            yield from zip(block, index.search(block, depth), strict=True)


def _scores(index: SearchIndex, pairs: Sequence[Pair], rows: Mapping[str, int], judge: Model | None) -> Any:
    """Each anchor's, with its positive."""
    anchors, positives = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if judge is not None:
        return np.concatenate(rerank_scores(judge, anchors, [[text] for text in positives]))
    new = list(dict.fromkeys(text for text in positives if text not in rows))
    embedded = dict(zip(new, index.embed_documents(new), strict=True))
    vectors = [index.vectors[rows[text]] if text in rows else embedded[text] for text in positives]
    return np.einsum("pw,pw->p", index.embed_queries(anchors), vectors)
