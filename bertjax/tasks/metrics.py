"""Scores from predictions and targets."""

import numpy as np


def classification(predicted: np.ndarray, actual: np.ndarray, classes: int) -> dict[str, float]:
    """Accuracy, Matthews correlation, and F1: the second class's when there are two, else the mean over classes."""
    hits, guesses, truths = (
        np.bincount(labels, minlength=classes).astype(np.float64)
        for labels in (actual[predicted == actual], predicted, actual)
    )
    count = len(actual)
    f1 = 2 * hits / np.maximum(guesses + truths, 1)
    spread = np.sqrt((count**2 - guesses @ guesses) * (count**2 - truths @ truths))
    return {
        "accuracy": float(hits.sum() / count),
        "f1": float(f1[1] if classes == 2 else f1[guesses + truths > 0].mean()),
        "matthews": float((hits.sum() * count - guesses @ truths) / spread) if spread else 0.0,
    }
