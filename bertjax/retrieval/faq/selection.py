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
_MOST_PROBED_LABELS, _MOST_HELD_OUT = 500, 2000
_MISTAKEN = 0.05  # the share that a threshold gets wrong, when it has only one kind of question to go by
_ANSWERED, _CONFIDENCE = 0.92, 0.99  # the least share of new questions that a tuned index answers, and how surely
_LOWEST = 0.005  # the quantile that stands for the lowest of some scores, as the very lowest may be of a wrong label

Split = tuple[Examples, Examples]
Places = tuple[np.ndarray, np.ndarray]
"""Of a split's kept examples, and of its held-out ones"""


class Selection(NamedTuple):
    ranker: Ranker
    threshold: float | None
    accuracy: float | None
    """On held-out examples. None if there are none."""


class Trial(NamedTuple):
    is_right: np.ndarray
    best_scores: np.ndarray
    outside_scores: np.ndarray


def choose(examples: Examples, name: str, out_of_scope: np.ndarray) -> Selection:
    """The best method of this name, or of any if it is "auto", fitted to all the examples."""
    methods = candidates(name, examples)
    if not (places := fold_places(examples)):
        ranker = Ranker.fit(examples, Method("prototype") if name == "auto" else methods[0])
        return Selection(ranker, _threshold(np.zeros(0), ranker.scores(out_of_scope).max(1)), None)
    trials = {method: try_method(method, examples, places, out_of_scope) for method in methods}
    usual = trials[methods[0]].is_right
    better = [method for method in methods if _is_clearly_better(trials[method].is_right, usual)]
    method = max(better, key=lambda method: trials[method].is_right.sum(), default=methods[0])
    trial = trials[method]
    threshold = _threshold(trial.best_scores, trial.outside_scores)
    return Selection(Ranker.fit(examples, method), threshold, float(trial.is_right.mean()))


def choose_tuned(
    examples: Examples, name: str, out_of_scope: np.ndarray, texts: Sequence[str], record: HeldOut
) -> Selection:
    """For a tuned encoder. Rehearsals speak for the examples that it has seen, and cross-validation for the others."""
    is_seen = record.has_seen(texts)
    if record.tuned_on.size and not is_seen.any():
        return choose(examples, name, out_of_scope)
    ranker = _tuned_ranker(examples, name)
    outside = ranker.scores(out_of_scope).max(1)
    if not record.outcomes.size:
        return Selection(ranker, _threshold(np.zeros(0), outside) if outside.size else _guessed_threshold(ranker), None)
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
    methods = [method for method in _CANDIDATES if name in ("auto", method.name)]
    if name == "auto" and len(np.unique(examples.classes)) > _MOST_PROBED_LABELS:
        return [method for method in methods if method.name != "probe"]
    return methods


def folds(examples: Examples) -> list[Split]:
    """Pairs of kept and held-out examples."""
    return [(examples.take(kept), examples.take(held_out)) for kept, held_out in fold_places(examples)]


def fold_places(examples: Examples, is_wanted: np.ndarray | bool = True) -> list[Places]:
    """Every class is in each kept part, and copies of an example stay together. Only the wanted ones are scored."""
    seen: dict[tuple[int, bytes], int] = {}
    # Copies are told by signs alone, as a text's vector differs in its last bits with its place in a batch.
    signs = examples.vectors > examples.vectors.mean(0)
    keys = zip(examples.classes.tolist(), map(np.ndarray.tobytes, signs), strict=True)
    first = np.array([seen.setdefault(key, index) for index, key in enumerate(keys)])
    distinct = np.random.default_rng(0).permutation(np.unique(first))
    distinct = distinct[np.argsort(examples.classes[distinct], kind="stable")]
    counts = np.unique(examples.classes[distinct], return_counts=True)[1]
    fold = np.empty(len(first), int)
    fold[distinct] = np.where(counts.repeat(counts) > 1, ranges(0, counts) % _FOLDS, -1)
    splits, room = [], _MOST_HELD_OUT
    for index in range(_FOLDS):
        held_out = np.flatnonzero((fold[first] == index) & is_wanted)
        if held_out.size and room > 0:
            sample = np.random.default_rng(index).permutation(held_out)[:_MOST_HELD_OUT]
            splits.append((np.flatnonzero(fold[first] != index), sample))
            room -= held_out.size
    return splits


def assess(splits: Sequence[Split], temperature: float, *, tuned: bool) -> dict[str, float]:
    """The default method's accuracy on held-out examples, and the cross-entropy of their cosines to the prototypes."""
    right, losses = [], []
    for support, queries in splits:
        ranker = _tuned_ranker(support, "auto") if tuned else choose(support, "auto", support.vectors[:0]).ranker
        is_label = queries.classes[:, None] == ranker.classes
        cosines = Ranker.fit(support, Method("prototype")).scores(queries.vectors)
        right += is_label[np.arange(len(is_label)), ranker.scores(queries.vectors).argmax(1)][is_label.any(1)].tolist()
        losses += (-special.log_softmax(cosines / temperature, axis=1))[is_label].tolist()
    return {"loss": float(np.mean(losses)), "accuracy": float(np.mean(right))}


def auroc(inside: np.ndarray, outside: np.ndarray) -> float:
    """The chance that a question in scope scores above one out of scope."""
    from scipy.stats import mannwhitneyu  # takes a second to import

    pairs = mannwhitneyu(inside.astype(float), outside.astype(float), method="asymptotic").statistic
    return float(pairs / (inside.size * outside.size))


def try_method(method: Method, examples: Examples, places: Sequence[Places], out_of_scope: np.ndarray) -> Trial:
    parts = [(np.zeros(0, bool), np.zeros(0, np.float32), np.zeros(0, np.float32))]
    for kept, held_out in places:
        ranker = Ranker.fit(examples.take(kept), method)
        scores = ranker.scores(examples.vectors[held_out])
        is_right = ranker.classes[scores.argmax(1)] == examples.classes[held_out]
        parts.append((is_right, scores.max(1), ranker.scores(out_of_scope).max(1)))
    return Trial(*map(np.concatenate, zip(*parts, strict=True)))


def _tuned_ranker(examples: Examples, name: str) -> Ranker:
    """Tuning has drawn each label's examples together, which flatters prototypes, so the first candidate stays."""
    is_bare = name == "auto" and not fold_places(examples)
    return Ranker.fit(examples, Method("prototype") if is_bare else candidates(name, examples)[0])


def _is_clearly_better(is_right: np.ndarray, usual: np.ndarray) -> bool:
    """McNemar's test."""
    won, lost = (is_right & ~usual).sum(), (usual & ~is_right).sum()
    return won - lost > _CLEARLY * np.sqrt(won + lost)


def _threshold(inside: np.ndarray, outside: np.ndarray) -> float | None:
    """The cut that best separates the scores of the two kinds of question, or a quantile of the kind to be trusted."""
    if not outside.size:
        return float(np.quantile(inside, _MISTAKEN)) if inside.size else None
    if not inside.size:
        return float(np.quantile(outside, 1 - _MISTAKEN))
    scores = np.unique(np.concatenate([inside, outside]))
    cuts = np.append(scores[0], (scores[:-1] + scores[1:]) / 2)
    outside_share, inside_share = (np.searchsorted(np.sort(part), cuts) / len(part) for part in (outside, inside))
    return float(cuts[(outside_share - inside_share).argmax()])


def _tolerance_limit(scores: np.ndarray) -> float:
    """The highest of these scores that enough new questions reach, allowing for the luck of the sample (Wilks 1941)."""
    # The chance that at most k of the scores lie among those that may be turned away, in which case the next does not.
    risks = special.bdtr(np.arange(len(scores)), len(scores), 1 - _ANSWERED)
    return float(np.sort(scores)[max((risks <= 1 - _CONFIDENCE).sum() - 1, 0)])


def _guessed_threshold(ranker: Ranker) -> float | None:
    """With only seen examples to go by: midway between their lowest scores, and their usual one for another label."""
    examples = ranker.examples
    if len(ranker.classes) < 2 or not (places := fold_places(examples)):
        return None
    method = Method("nearest" if ranker.method.name == "nearest" else "prototype")
    scores = [Ranker.fit(examples.take(kept), method).scores(examples.vectors[held_out]) for kept, held_out in places]
    second, best = np.sort(np.concatenate(scores))[:, -2:].T
    return float((np.quantile(best, _LOWEST) + np.median(second)) / 2)
