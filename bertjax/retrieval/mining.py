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
"""An anchor, its positive, and any negatives that it has already."""
_Ranked = dict[str, list[tuple[str, float]]]
"""Each anchor's candidates with their scores, best first."""

_PAIRS_AT_ONCE = 4096
_HITS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Mining:
    """How many negatives a pair gets, and from which ranks."""

    negatives: int = 3
    min_rank: int = 1
    max_rank: int = 100
    """Ranks count from 1, among the documents that are not known to match the anchor."""
    margin: float | None = None
    """How far below the positive's score a negative's must be."""

    def __post_init__(self) -> None:
        check_count(self.negatives, "--negatives")
        check_count(self.min_rank, "--min-rank")
        if self.max_rank - self.min_rank + 1 < self.negatives:
            ranks = f"the ranks {self.min_rank} to {self.max_rank}"
            raise BertjaxError(f"{ranks} cannot hold {self.negatives} negatives; raise --max-rank")
        if self.margin is not None and not math.isfinite(self.margin):
            raise BertjaxError(f"--margin must be a number, not {self.margin}")


def read_pairs(files: Inputs, data: DataConfig) -> list[Pair]:
    """Read pairs that all match. Pairs with scores that differ, or are 0, are refused."""
    records = list(read_matches(files, data, labelled=True))
    for record in records:
        if record.label != records[0].label or record.label == 0:
            remedy = "keep those that do, with no score"
            raise BertjaxError(f"{record.origin}: the pairs have scores, so not all match; {remedy}")
    return [tuple(record.text) for record in records]


def mine(
    index: SearchIndex, pairs: Sequence[Pair], how: Mining, reranker: Model | None = None
) -> Iterator[dict[str, Any]]:
    """Yield each pair with its negatives, as `task=embed` reads it. Any reranker gives the ranks and the scores."""
    partners = defaultdict[str, set[str]](set)
    for anchor, positive, *_ in pairs:
        partners[anchor] |= {anchor, positive}
        partners[positive].add(anchor)
    rows = {text: row for row, text in enumerate(index.texts)}
    for first in range(0, len(pairs), _PAIRS_AT_ONCE):
        block = pairs[first : first + _PAIRS_AT_ONCE]
        known = {anchor: partners[anchor] for anchor, *_ in block}
        ranked = _candidates(index, known, rows, how.max_rank)
        if reranker is not None:
            ranked = _reranked(ranked, reranker, how.max_rank)
        limits = np.full(len(block), math.inf)
        if how.margin is not None:
            limits = _positives_scores(index, block, rows, reranker) - how.margin
        for (anchor, positive, *given), limit in zip(block, limits, strict=True):
            candidates = ranked[anchor][how.min_rank - 1 :]
            mined = [text for text, score in candidates if score < limit and text not in given]
            yield {"anchor": anchor, "positive": positive, "negatives": given + mined[: how.negatives]}


def _candidates(index: SearchIndex, known: Mapping[str, set[str]], rows: Mapping[str, int], count: int) -> _Ranked:
    """For each anchor, return the best texts that are not known to match it, each once and with its score."""
    ranked: _Ranked = {anchor: [] for anchor in known}
    repeats = min(len(index) - len(rows), 10 * count)
    depths = {anchor: count + repeats + len(matches) for anchor, matches in known.items()}
    for anchor, hits in _search(index, depths):
        matches = known[anchor]
        # A positive that the corpus lacks may be there under a title, or as a part of a longer document.
        parts = [text for text in matches - {anchor, ""} if text not in rows]
        scores = {hit["text"]: hit["score"] for hit in hits if hit["text"] not in matches}
        others = ((text, score) for text, score in scores.items() if not any(part in text for part in parts))
        ranked[anchor] = list(itertools.islice(others, count))
    return ranked


def _reranked(ranked: _Ranked, reranker: Model, count: int) -> _Ranked:
    """Return the same candidates with the reranker's scores, and in its order."""
    documents = [[text for text, _ in candidates] for candidates in ranked.values()]
    reranked = {}
    for anchor, texts, scores in zip(ranked, documents, rerank_scores(reranker, ranked, documents), strict=True):
        best_scores, positions = best(scores, count)
        reranked[anchor] = [(texts[position], score) for score, position in zip(best_scores, positions, strict=True)]
    return reranked


def _search(index: SearchIndex, depths: Mapping[str, int]) -> Iterator[tuple[str, list[Hit]]]:
    """Yield each anchor's hits, to its own depth at least. One with many partners does not take the others as deep."""
    by_depth = defaultdict(list)
    for anchor, depth in depths.items():
        power_of_two = 1 << (depth - 1).bit_length()
        by_depth[power_of_two].append(anchor)
    for depth, anchors in by_depth.items():
        at_once = max(_HITS_AT_ONCE // depth, 1)
        for first in range(0, len(anchors), at_once):
            block = anchors[first : first + at_once]
            yield from zip(block, index.search(block, depth), strict=True)


def _positives_scores(
    index: SearchIndex, pairs: Sequence[Pair], rows: Mapping[str, int], reranker: Model | None
) -> np.ndarray:
    """Return the score of each anchor with its positive."""
    anchors = [pair[0] for pair in pairs]
    positives = [pair[1] for pair in pairs]
    if reranker is not None:
        return np.concatenate(rerank_scores(reranker, anchors, [[text] for text in positives]))
    new = list(dict.fromkeys(text for text in positives if text not in rows))
    embedded = dict(zip(new, index.embed_documents(new), strict=True))
    vectors = [index.vectors[rows[text]] if text in rows else embedded[text] for text in positives]
    return np.einsum("pw,pw->p", index.embed_queries(anchors), vectors)
