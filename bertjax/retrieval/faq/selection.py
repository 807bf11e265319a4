"""Choosing a ranking method and its "no answer" threshold, by cross-validation on the support set."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from bertjax.data.ragged import ranges
from bertjax.retrieval.faq.held_out import HeldOut
from bertjax.retrieval.faq.ranking import METHODS, Examples, Method, Ranker

# The first is kept unless another is clearly better, as the folds of a small support set are noisy.
_CANDIDATES = (
    Method("probe", 0.03, nearness=3, whitening=0.3),
    Method("probe", 0.3),
    Method("probe", 0.003),
    Method("prototype"),
    Method("nearest"),
)
_CLEARLY = 1.5  # standard errors
_FOLDS = 5
# These keep the cost linear in the examples: a probe's grows with the labels too, and a search's with the queries.
_MOST_PROBED_LABELS = 500
_MOST_HELD_OUT = 2000
_MISTAKEN = 0.05  # the share that a threshold gets wrong, when it has only one kind of question to go by
_ANSWERED = 0.92  # the least share of new questions that a tuned index answers
_CONFIDENCE = 0.99  # how surely it does
_LOWEST = 0.005  # the quantile that stands for the lowest of some scores, as the very lowest may be of a wrong label

Split = tuple[Examples, Examples]
Places = tuple[np.ndarray, np.ndarray]
"""They are the indices of a split's kept examples, and of its held-out ones."""


class Selection(NamedTuple):
    """The method and the threshold that were chosen for a support set."""

    ranker: Ranker
    threshold: float | None
    accuracy: float | None
    """It is measured on held-out examples, and is None if there are none."""


class Trial(NamedTuple):
    """How a method fared on the held-out examples of all folds, and on the questions that are out of scope."""

    is_right: np.ndarray
    best_scores: np.ndarray
    outside_scores: np.ndarray


def choose(examples: Examples, name: str, out_of_scope: np.ndarray) -> Selection:
    """Choose the best method of this name, or of any if it is "auto", and fit it to all the examples."""
    methods = candidates(name, examples)
    default = methods[0]
    places = fold_places(examples)
    if not places:
        ranker = Ranker.fit(examples, Method("prototype") if name == "auto" else default)
        return Selection(ranker, _threshold(np.zeros(0), ranker.scores(out_of_scope).max(1)), None)
    trials = {method: try_method(method, examples, places, out_of_scope) for method in methods}
    better = [method for method in methods if _is_clearly_better(trials[method].is_right, trials[default].is_right)]
    winner = max(better, key=lambda method: trials[method].is_right.sum(), default=default)
    trial = trials[winner]
    threshold = _threshold(trial.best_scores, trial.outside_scores)
    return Selection(Ranker.fit(examples, winner), threshold, float(trial.is_right.mean()))


def choose_tuned(
    examples: Examples, name: str, out_of_scope: np.ndarray, texts: Sequence[str], record: HeldOut
) -> Selection:
    """Choose for a tuned encoder. Rehearsals speak for the examples that it has seen, and folds for the others."""
    is_seen = record.has_seen(texts)
    if record.tuned_on.size and not is_seen.any():
        return choose(examples, name, out_of_scope)
    ranker = _tuned_ranker(examples, name)
    outside = ranker.scores(out_of_scope).max(1)
    if not record.outcomes.size:
        threshold = _threshold(np.zeros(0), outside) if outside.size else _guessed_threshold(ranker)
        return Selection(ranker, threshold, None)

    outcomes = record.outcomes_of(texts)
    if len(outcomes) < min(is_seen.sum(), len(record.outcomes)) / 2:  # too few of the rehearsed examples are left
        outcomes = record.outcomes
    # Both kinds of example get a say in proportion to their number.
    unseen = np.random.default_rng(0).permutation(np.flatnonzero(~is_seen))
    sample = unseen[: math.ceil(len(unseen) * len(outcomes) / is_seen.sum())]
    places = fold_places(examples, np.isin(np.arange(len(texts)), sample))
    trial = try_method(ranker.method, examples, places, out_of_scope[:0])

    column = METHODS.index(ranker.method.name)
    inside = np.concatenate([outcomes["score"][:, column], trial.best_scores])
    is_right = np.concatenate([outcomes["is_right"][:, column], trial.is_right])
    threshold = _threshold(inside, outside) if outside.size else _tolerance_limit(inside)
    return Selection(ranker, threshold, float(is_right.mean()))


def candidates(name: str, examples: Examples) -> list[Method]:
    """Return the methods to try under this name, with the default first."""
    methods = [method for method in _CANDIDATES if name in ("auto", method.name)]
    if name == "auto" and len(np.unique(examples.classes)) > _MOST_PROBED_LABELS:
        return [method for method in methods if method.name != "probe"]
    return methods


def folds(examples: Examples) -> list[Split]:
    """Return each fold's kept and held-out examples."""
    return [(examples.take(kept), examples.take(held_out)) for kept, held_out in fold_places(examples)]


def fold_places(examples: Examples, is_wanted: np.ndarray | bool = True) -> list[Places]:
    """Return each fold's indices. Every class is in each kept part, and only wanted examples are held out."""
    fold_of = _assign_folds(examples)
    places = []
    room = _MOST_HELD_OUT
    for fold in range(_FOLDS):
        held_out = np.flatnonzero((fold_of == fold) & is_wanted)
        if held_out.size and room > 0:
            sample = np.random.default_rng(fold).permutation(held_out)[:_MOST_HELD_OUT]
            places.append((np.flatnonzero(fold_of != fold), sample))
            room -= held_out.size
    return places


def assess(splits: Sequence[Split], temperature: float, *, tuned: bool) -> dict[str, float]:
    """Return the default method's held-out accuracy, and the cross-entropy of the cosines to the prototypes."""
    is_right = []
    losses = []
    for support, queries in splits:
        no_vectors = support.vectors[:0]
        ranker = _tuned_ranker(support, "auto") if tuned else choose(support, "auto", no_vectors).ranker
        is_label = queries.classes[:, None] == ranker.classes
        predicted = ranker.classes[ranker.scores(queries.vectors).argmax(1)]
        is_right += (predicted == queries.classes)[is_label.any(1)].tolist()
        cosines = Ranker.fit(support, Method("prototype")).scores(queries.vectors)
        log_probs = special.log_softmax(cosines / temperature, axis=1)
        losses += (-log_probs[is_label]).tolist()
    return {"loss": float(np.mean(losses)), "accuracy": float(np.mean(is_right))}


def auroc(inside: np.ndarray, outside: np.ndarray) -> float:
    """Return the chance that a question in scope scores above one out of scope."""
    from scipy.stats import mannwhitneyu  # takes a second to import

    pairs = mannwhitneyu(inside.astype(float), outside.astype(float), method="asymptotic").statistic
    return float(pairs / (inside.size * outside.size))


def try_method(method: Method, examples: Examples, places: Sequence[Places], out_of_scope: np.ndarray) -> Trial:
    """Fit the method to each fold's kept examples, and score the held-out ones."""
    trials = [Trial(np.zeros(0, bool), np.zeros(0, np.float32), np.zeros(0, np.float32))]  # there may be no folds
    for kept, held_out in places:
        ranker = Ranker.fit(examples.take(kept), method)
        scores = ranker.scores(examples.vectors[held_out])
        is_right = ranker.classes[scores.argmax(1)] == examples.classes[held_out]
        trials.append(Trial(is_right, scores.max(1), ranker.scores(out_of_scope).max(1)))
    return Trial(*map(np.concatenate, zip(*trials, strict=True)))


def _assign_folds(examples: Examples) -> np.ndarray:
    """Return each example's fold, or -1 for the only one of its class. Copies of an example share a fold."""
    # Copies are told by signs alone, as a text's vector differs in its last bits with its place in a batch.
    signs = examples.vectors > examples.vectors.mean(0)
    keys = zip(examples.classes.tolist(), map(np.ndarray.tobytes, signs), strict=True)
    first_by_key: dict[tuple[int, bytes], int] = {}
    first_copy = np.array([first_by_key.setdefault(key, index) for index, key in enumerate(keys)])

    distinct = np.random.default_rng(0).permutation(np.unique(first_copy))
    distinct = distinct[np.argsort(examples.classes[distinct], kind="stable")]
    counts = np.unique(examples.classes[distinct], return_counts=True)[1]
    fold_of = np.empty(len(first_copy), int)
    fold_of[distinct] = np.where(counts.repeat(counts) > 1, ranges(0, counts) % _FOLDS, -1)
    return fold_of[first_copy]


def _tuned_ranker(examples: Examples, name: str) -> Ranker:
    """Fit the default method. Tuning has drawn each label's examples together, so folds would flatter prototypes."""
    if name == "auto" and not fold_places(examples):
        return Ranker.fit(examples, Method("prototype"))
    return Ranker.fit(examples, candidates(name, examples)[0])


def _is_clearly_better(is_right: np.ndarray, default_is_right: np.ndarray) -> bool:
    """Compare a method with the default by McNemar's test."""
    won = (is_right & ~default_is_right).sum()
    lost = (default_is_right & ~is_right).sum()
    return won - lost > _CLEARLY * np.sqrt(won + lost)


def _threshold(inside: np.ndarray, outside: np.ndarray) -> float | None:
    """Return the cut that best separates the scores in scope from those out of it, or a quantile of the only kind."""
    if not inside.size and not outside.size:
        return None
    if not outside.size:
        return float(np.quantile(inside, _MISTAKEN))
    if not inside.size:
        return float(np.quantile(outside, 1 - _MISTAKEN))
    scores = np.unique(np.concatenate([inside, outside]))
    cuts = np.append(scores[0], (scores[:-1] + scores[1:]) / 2)
    outside_below = np.searchsorted(np.sort(outside), cuts) / len(outside)
    inside_below = np.searchsorted(np.sort(inside), cuts) / len(inside)
    return float(cuts[(outside_below - inside_below).argmax()])


def _tolerance_limit(scores: np.ndarray) -> float:
    """Return the highest score that enough new questions reach, allowing for the luck of the sample (Wilks 1941)."""
    # The chance that at most k of the scores lie among those that may be turned away, in which case the next does not.
    risks = special.bdtr(np.arange(len(scores)), len(scores), 1 - _ANSWERED)
    rank = max((risks <= 1 - _CONFIDENCE).sum() - 1, 0)
    return float(np.sort(scores)[rank])


def _guessed_threshold(ranker: Ranker) -> float | None:
    """Guess from seen examples alone: midway between their lowest scores, and their usual one for another label."""
    examples = ranker.examples
    if len(ranker.classes) < 2:
        return None
    places = fold_places(examples)
    if not places:
        return None
    method = Method("nearest" if ranker.method.name == "nearest" else "prototype")
    scores = [Ranker.fit(examples.take(kept), method).scores(examples.vectors[held_out]) for kept, held_out in places]
    second, best = np.sort(np.concatenate(scores))[:, -2:].T
    return float((np.quantile(best, _LOWEST) + np.median(second)) / 2)
