"""A threshold for each label of a multi-label classifier, from [examples, labels] scores and booleans."""

import numpy as np

FEWEST_POSITIVES = 5
_FOLDS = 5


def tuned(scores: np.ndarray, actual: np.ndarray, default: float) -> np.ndarray:
    """Return the threshold that gives each label its best F1. One with too few positives keeps the default."""
    return np.array([_best_cut(scores[:, label], actual[:, label], default) for label in range(scores.shape[1])])


def cross_validated(scores: np.ndarray, actual: np.ndarray, default: float) -> np.ndarray:
    """Return predictions for which no example has had a say in its own thresholds."""
    predicted = np.zeros_like(actual)
    for fold in range(_FOLDS):
        is_held_out = np.arange(len(actual)) % _FOLDS == fold
        predicted[is_held_out] = scores[is_held_out] >= tuned(scores[~is_held_out], actual[~is_held_out], default)
    return predicted


def _best_cut(scores: np.ndarray, is_true: np.ndarray, default: float) -> float:
    if is_true.sum() < FEWEST_POSITIVES:
        return default
    order = np.argsort(-scores, kind="stable")
    lowest_in = scores[order].astype(np.float64)
    highest_out = np.append(lowest_in[1:], 0)
    f1 = 2 * is_true[order].cumsum() / (np.arange(1, len(order) + 1) + is_true.sum())
    best = np.where(lowest_in > highest_out, f1, 0).argmax()  # no cut parts equal scores
    return float(lowest_in[best] + highest_out[best]) / 2
