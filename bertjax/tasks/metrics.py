"""Scores from predictions and targets."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bertjax.tasks.tag_entities import entities_in, entity_scores

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f]")  # Thai, Lao, Japanese, Chinese


def classification(predicted: np.ndarray, actual: np.ndarray, classes: int) -> dict[str, float]:
    """Accuracy, Matthews correlation, and F1: the second class's when there are two, else the mean over classes."""
    hits, guesses, truths = (
        np.bincount(labels, minlength=classes).astype(np.float64)
        for labels in (actual[predicted == actual], predicted, actual)
    )
    count = len(actual)
    f1 = _f1(hits, guesses, truths)
    spread = np.sqrt((count**2 - guesses @ guesses) * (count**2 - truths @ truths))
    return {
        "accuracy": float(hits.sum() / count),
        "f1": float(f1[1] if classes == 2 else f1[guesses + truths > 0].mean()),
        "matthews": float((hits.sum() * count - guesses @ truths) / spread) if spread else 0.0,
    }


def multilabel(predicted: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    """From [examples, labels] booleans. `f1` pools all labels, and `accuracy` needs the whole set right."""
    hits, guesses, truths = (predicted & actual).sum(0), predicted.sum(0), actual.sum(0)
    return {
        "accuracy": float((predicted == actual).all(1).mean()),
        "f1": float(_f1(hits.sum(), guesses.sum(), truths.sum())),
        "macro_f1": float(_f1(hits, guesses, truths).sum() / max(np.count_nonzero(guesses + truths), 1)),
    }


def correlation(predicted: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    """0 where either side is constant."""
    from scipy.stats import rankdata  # takes a second to import

    return {"pearson": _pearson(predicted, actual), "spearman": _pearson(rankdata(predicted), rankdata(actual))}


def tagging(predicted: Sequence[Sequence[str]], actual: Sequence[Sequence[str]]) -> dict[str, float]:
    """`accuracy` counts words, and the others whole entities."""
    guesses, truths = (
        {(index, entity) for index, tags in enumerate(side) for entity in entities_in(tags)}
        for side in (predicted, actual)
    )
    same = [one == other for pair in zip(predicted, actual, strict=True) for one, other in zip(*pair, strict=True)]
    return entity_scores(guesses, truths) | {"accuracy": sum(same) / max(len(same), 1)}


def answering(predicted: Sequence[str], actual: Sequence[Sequence[str]]) -> dict[str, float]:
    """SQuAD 2.0's official scores. A question with no answers is unanswerable."""
    scores = np.array([_answer_scores(guess, truths) for guess, truths in zip(predicted, actual, strict=True)])
    results = {"exact_match": scores[:, 0].mean(), "f1": scores[:, 1].mean()}
    has_answer = np.array([bool(truths) for truths in actual])
    if has_answer.any() and not has_answer.all():
        results |= {"answerable_f1": scores[has_answer, 1].mean(), "unanswerable_f1": scores[~has_answer, 1].mean()}
    return {name: float(value) for name, value in results.items()}


def _answer_scores(guess: str, truths: Sequence[str]) -> tuple[float, float]:
    words = _answer_words(guess)
    references = [own for own in map(_answer_words, truths) if own] or [[]]
    if words in references:
        return 1, 1
    shared = [(Counter(words) & Counter(own)).total() for own in references]
    return 0, max(float(_f1(hits, len(words), len(own))) for hits, own in zip(shared, references, strict=True))


def _answer_words(text: str) -> list[str]:
    """In a script without spaces each character is a word, as in MLQA and CMRC, and all punctuation goes."""
    if _UNSPACED.search(text):
        text = _UNSPACED.sub(r" \g<0> ", "".join(one for one in text if unicodedata.category(one)[0] != "P"))
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(hits: np.ndarray | int, guesses: np.ndarray | int, truths: np.ndarray | int) -> np.ndarray:
    return 2 * hits / np.maximum(guesses + truths, 1)


def _pearson(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0
