"""Scores by label, confusions, mistakes and calibration, for the tasks that give labels."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bertjax.core.task import Readout
from bertjax.data.sequences import Sequences
from bertjax.data.windows import Windows
from bertjax.tasks.base import Task, strings_in
from bertjax.tasks.classify import Classify
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.tag import Tag
from bertjax.tasks.whole_texts import labels_of

_MISTAKES = 20
_BINS = 10
_CHARACTERS = 500  # of a mistake's text
_CONTEXT = 60  # characters on each side of an entity


class _Guess(NamedTuple):
    """One label or entity that the data has, or the model gives, or both. None stands for the side that lacks it."""

    record: int
    actual: str | None
    predicted: str | None
    score: float
    span: tuple[int, int] | None = None


def can_report(task: Task | None) -> bool:
    """Say whether the task gives labels. A subclass does not count, as it may read out something else."""
    return type(task) in _GUESSERS


def report_on(task: Task, readout: Readout, dataset: Any) -> dict[str, Any]:
    guesses = list(_GUESSERS[type(task)](task, readout, dataset))
    pairs = Counter((guess.actual, guess.predicted) for guess in guesses)
    truths = Counter(guess.actual for guess in guesses)
    given = Counter(guess.predicted for guess in guesses)
    names = sorted(name for name in truths | given if name is not None)
    nothing = "(none)"
    while nothing in names:
        nothing = f"({nothing})"
    confusion = defaultdict[str, dict[str, int]](dict)
    for (actual, predicted), count in pairs.most_common():
        confusion[actual or nothing][predicted or nothing] = count
    mistakes = (guess for guess in guesses if guess.actual != guess.predicted)
    wrong = heapq.nlargest(_MISTAKES, mistakes, key=lambda guess: guess.score)
    return {
        "labels": {name: _scores(pairs[name, name], given[name], truths[name]) for name in names},
        "confusion": {name: confusion[name] for name in (*names, nothing) if name in confusion},
        "mistakes": [_mistake(guess, dataset, nothing) for guess in wrong],
        "calibration": _calibration([guess for guess in guesses if guess.predicted is not None]),
    }


def _scores(hits: int, guesses: int, truths: int) -> dict[str, float]:
    shares = {"precision": hits / max(guesses, 1), "recall": hits / max(truths, 1), "f1": 2 * hits / (guesses + truths)}
    return shares | {"support": truths}


def _mistake(guess: _Guess, dataset: Sequences, nothing: str) -> dict[str, Any]:
    record = dataset.records[guess.record]
    text = " | ".join(strings_in(record.text))
    if guess.span:
        start, end = guess.span
        text = f"{text[max(start - _CONTEXT, 0) : start]}[{text[start:end]}]{text[end : end + _CONTEXT]}"
    sides = {"label": guess.actual or nothing, "predicted": guess.predicted or nothing}
    return {"text": text[:_CHARACTERS], **sides, "score": guess.score, "origin": record.origin}


def _calibration(guesses: list[_Guess]) -> list[dict[str, float]]:
    """For each tenth of the scores that has any guesses, return their mean score, and the share that are right."""
    scores = np.nan_to_num([guess.score for guess in guesses])
    is_right = np.array([guess.actual == guess.predicted for guess in guesses])
    bins = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    tenths = []
    for index in np.unique(bins):
        inside = bins == index
        accuracy = float(is_right[inside].mean())
        tenths.append({"score": float(scores[inside].mean()), "accuracy": accuracy, "count": int(inside.sum())})
    return tenths


def _of_classes(task: Classify, readout: Readout, dataset: Sequences) -> Iterator[_Guess]:
    best = task.best(readout, dataset)
    columns = labels_of(dataset).tolist(), best["predicted"].tolist(), best["score"].tolist()
    for record, (actual, predicted, score) in enumerate(zip(*columns, strict=True)):
        yield _Guess(record, task.labels[actual], task.labels[predicted], score)


def _of_label_sets(task: Multilabel, readout: Readout, dataset: Sequences) -> Iterator[_Guess]:
    scores = task.of_records(readout["scores"], dataset)
    actual = labels_of(dataset)
    chosen = task.chosen(scores)
    for record, index in np.argwhere(chosen | actual).tolist():
        name = task.labels[index]
        score = float(scores[record, index])
        if not chosen[record, index]:
            yield _Guess(record, name, None, 1 - score)
        elif actual[record, index]:
            yield _Guess(record, name, name, score)
        else:
            yield _Guess(record, None, name, score)


def _of_entities(task: Tag, readout: Readout, dataset: Windows) -> Iterator[_Guess]:
    for record, guess in enumerate(task.guesses(readout, dataset)):
        actual = dataset.records[record].label.entities
        unmatched = {entity[:2]: entity for entity in guess.entities}
        # Where the data has two types for one span, the one that was found comes first.
        in_order = sorted(actual, key=lambda entity: (entity[:2], entity not in guess.entities, entity.label))
        for start, end, label in in_order:
            if found := unmatched.pop((start, end), None):
                yield _Guess(record, label, found.label, guess.entities[found], (start, end))
            else:
                is_touched = (guess.spans[:, 0] < end) & (start < guess.spans[:, 1])
                yield _Guess(record, label, None, float(guess.scores[is_touched].mean()), (start, end))
        for span, found in unmatched.items():
            yield _Guess(record, None, found.label, guess.entities[found], span)


_GUESSERS: dict[type, Any] = {Classify: _of_classes, Multilabel: _of_label_sets, Tag: _of_entities}
