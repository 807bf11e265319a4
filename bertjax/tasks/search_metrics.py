"""The measures of a ranking, as trec_eval defines them: gains are linear, and a grade of 1 or more is relevant."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.readers.collection import Qrels

Run = Mapping[str, Mapping[str, float]]
"""For each query's id, the scores of the documents that were found, by their ids."""

USUAL = "ndcg@10", "mrr@10", "recall@100"


def _dcg(gains: np.ndarray) -> float:
    return float((gains / np.log2(np.arange(len(gains)) + 2)).sum())


def _ranks(gains: np.ndarray) -> np.ndarray:
    """Return the ranks of the relevant documents, from 1."""
    return np.flatnonzero(gains) + 1


# Each takes the gains of the first k documents, those of all the relevant ones from the highest down, and k.
MEASURES: dict[str, Callable[[np.ndarray, np.ndarray, int], float]] = {
    "ndcg": lambda gains, ideal, k: _dcg(gains) / _dcg(ideal[:k]),
    "mrr": lambda gains, ideal, k: (1 / _ranks(gains)).max(initial=0),
    "recall": lambda gains, ideal, k: len(_ranks(gains)) / len(ideal),
    "precision": lambda gains, ideal, k: len(_ranks(gains)) / k,
    "map": lambda gains, ideal, k: ((gains > 0).cumsum()[gains > 0] / _ranks(gains)).sum() / len(ideal),
}


def parse(name: str) -> tuple[str, int]:
    """Split a name such as `ndcg@10` into its measure and its depth."""
    parts = re.fullmatch(r"([a-z]+)@([1-9]\d{0,8})", name)
    if not parts or parts[1] not in MEASURES:
        raise BertjaxError(f"unknown metric {name!r}; write one of {some(MEASURES, 8)} and a depth, as in ndcg@10")
    return parts[1], int(parts[2])


def depth_for(names: Iterable[str]) -> int:
    """Return how many documents a run needs for each query."""
    return max(parse(name)[1] for name in names)


def of_query(scores: Mapping[str, float], grades: Mapping[str, int], names: Sequence[str] = USUAL) -> dict[str, float]:
    """Scores are compared as float32, and of equal ones the later id in the alphabet comes first."""
    ranking = sorted(scores, key=lambda document: (np.float32(scores[document]), document), reverse=True)
    gains = np.array([max(grades.get(document, 0), 0) for document in ranking])
    ideal = np.array(sorted((grade for grade in grades.values() if grade > 0), reverse=True))
    if not len(ideal):
        return dict.fromkeys(names, 0.0)
    metrics = {}
    for name in names:
        measure, depth = parse(name)
        metrics[name] = float(MEASURES[measure](gains[:depth], ideal, depth))
    return metrics


def evaluate(run: Run, qrels: Qrels, names: Sequence[str] = USUAL) -> dict[str, float]:
    """Return the number of `queries` that are both in the run and judged, and each metric's mean over them."""
    by_query = [of_query(scores, qrels[query], names) for query, scores in run.items() if query in qrels]
    if not by_query:
        raise BertjaxError(f"none of the queries {some(run)} is among the judged ones, {some(qrels)}")
    means = {name: float(np.mean([metrics[name] for metrics in by_query])) for name in names}
    return {"queries": len(by_query)} | means
