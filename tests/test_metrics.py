import numpy as np
import pytest

from bertjax.tasks.metrics import classification


def test_two_classes():
    predicted, actual = np.array([1, 1, 1, 0, 0, 0, 0]), np.array([1, 1, 0, 1, 1, 0, 0])
    expected = {"accuracy": 4 / 7, "f1": 4 / 7, "matthews": np.corrcoef(predicted, actual)[0, 1]}
    assert classification(predicted, actual, 2) == pytest.approx(expected)


def test_mean_f1_leaves_out_classes_that_never_occur():
    assert classification(np.array([0, 0, 1]), np.array([0, 2, 1]), 4)["f1"] == pytest.approx((2 / 3 + 1 + 0) / 3)


def test_a_constant_guess_has_no_correlation():
    assert classification(np.zeros(3, int), np.array([0, 1, 0]), 2)["matthews"] == 0
