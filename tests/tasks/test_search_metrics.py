import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.tasks import search_metrics as metrics

THEIRS = {"ndcg": "ndcg_cut", "recall": "recall", "precision": "P", "map": "map_cut"}
DEPTHS = 1, 3, 10, 100


def test_random_runs_with_grades_and_ties_score_as_in_pytrec_eval():
    pytrec_eval = pytest.importorskip("pytrec_eval")
    rng, documents = np.random.default_rng(0), [*map(str, range(120)), "A", "a", "é"]

    def some_of(values):
        chosen = rng.choice(documents, rng.integers(1, len(documents)) // rng.choice([1, 8]) + 1, replace=False)
        return dict(zip(chosen.tolist(), rng.choice(values, len(chosen)).tolist(), strict=True))

    scales = [0.5], [-1.0, 0.0, 0.25, 3.0], rng.normal(size=1000), [1.0, 1.0 + 1e-10]
    run = {f"q{number}": some_of(scales[number % 4]) for number in range(300)}
    grades = [0], [1], [0, 1], [0, 1, 2, 3], [-1, 0, 1, 4]
    qrels = {f"q{number}": some_of(grades[number % 5]) for number in range(10, 310)}
    qrels = {query: own for query, own in qrels.items() if max(own.values()) >= 0}  # which trec_eval cannot size
    asked = {f"{name}.{','.join(map(str, DEPTHS))}" for name in THEIRS.values()} | {"recip_rank"}
    expected = {
        query: {f"{ours}@{k}": found[f"{theirs}_{k}"] for ours, theirs in THEIRS.items() for k in DEPTHS}
        | {f"mrr@{k}": found["recip_rank"] * (found["recip_rank"] >= 1 / k) for k in DEPTHS}
        for query, found in pytrec_eval.RelevanceEvaluator(qrels, asked).evaluate(run).items()
    }
    names = list(expected["q10"])
    for query, figures in expected.items():
        assert metrics.of_query(run[query], qrels[query], names) == pytest.approx(figures, abs=1e-12), query
    means = {name: np.mean([figures[name] for figures in expected.values()]) for name in names}
    assert metrics.evaluate(run, qrels, names) == pytest.approx({"queries": len(expected), **means})


def test_a_query_with_no_hits_scores_nothing_and_counts():
    figures = metrics.evaluate({"a": {}, "b": {"x": 1.0, "y": 2.0}}, {"a": {"x": 1}, "b": {"x": 1}})
    assert figures == pytest.approx({"queries": 2, "ndcg@10": 0.5 / np.log2(3), "mrr@10": 0.25, "recall@100": 0.5})


@pytest.mark.parametrize("name", ["ndcg", "ndcg@0", "hits@3"])
def test_an_unknown_metric_is_refused(name):
    with pytest.raises(BertjaxError, match="as in ndcg@10"):
        metrics.parse(name)
