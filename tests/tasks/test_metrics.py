import numpy as np
import pytest

from bertjax.tasks import metrics
from bertjax.tasks.metrics import classification


def test_two_classes():
    predicted, actual = np.array([1, 1, 1, 0, 0, 0, 0]), np.array([1, 1, 0, 1, 1, 0, 0])
    expected = {"accuracy": 4 / 7, "f1": 4 / 7, "matthews": np.corrcoef(predicted, actual)[0, 1]}
    assert classification(predicted, actual, 2) == pytest.approx(expected)


def test_mean_f1_leaves_out_classes_that_never_occur():
    assert classification(np.array([0, 0, 1]), np.array([0, 2, 1]), 4)["f1"] == pytest.approx((2 / 3 + 1 + 0) / 3)


def test_a_constant_guess_has_no_correlation():
    assert classification(np.zeros(3, int), np.array([0, 1, 0]), 2)["matthews"] == 0


def test_multilabel():
    predicted, actual = np.array([[1, 0, 0], [1, 1, 0]], bool), np.array([[1, 0, 0], [1, 0, 0]], bool)
    assert metrics.multilabel(predicted, actual) == pytest.approx({"accuracy": 0.5, "f1": 0.8, "macro_f1": 0.5})


def test_tied_scores_share_a_rank():
    scores = metrics.correlation(np.array([1.0, 5, 5, 100]), np.array([1.0, 3, 2, 4]))
    assert scores["spearman"] == pytest.approx(np.corrcoef([1, 2.5, 2.5, 4], [1, 3, 2, 4])[0, 1])
    assert metrics.correlation(np.ones(3), np.arange(3.0)) == {"pearson": 0, "spearman": 0}


def test_an_entity_counts_only_when_it_is_whole():
    scores = metrics.tagging([["B-A", "O", "B-B"], ["B-A"]], [["B-A", "I-A", "B-B"], ["O"]])
    assert scores == pytest.approx({"f1": 0.4, "precision": 1 / 3, "recall": 0.5, "accuracy": 0.5})


def test_answers_are_compared_without_case_articles_or_punctuation():
    scores = metrics.answering(["The cat!", "big cat", "", "cat"], [["dog", "a Cat"], ["cat"], [], []])
    assert scores == pytest.approx({"exact_match": 0.5, "f1": 2 / 3, "answerable_f1": 5 / 6, "unanswerable_f1": 0.5})
