"""Holding out a share of the training examples."""

import dataclasses
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.data_config import DataConfig, Parsed
from bertjax.core.task import Record
from bertjax.tasks.base import Task, strings_in


def parsed(task: Task, data: DataConfig, seed: int) -> DataConfig:
    """With each entry of `data.train` read, and `data.eval_share` of them all moved to `data.eval`."""
    sources = [task.examples([name], data) for name in data.train]
    records = [record for own in sources for record in own]
    is_held = iter(_held_out(task.name, records, data.eval_share, seed) if data.eval_share else [False] * len(records))
    train, held = [], list[Record]()
    for name, own in zip(data.train, sources, strict=True):
        train.append(Parsed([], str(name)))
        for record in own:
            (held if next(is_held) else train[-1].items).append(record)
    evaluation = (Parsed(held, "the held-out share of data.train"),) if data.eval_share else data.eval
    return dataclasses.replace(data, train=tuple(train), eval=evaluation, eval_share=0.0)


def identity(task: str, record: Record) -> Hashable:
    """What two copies of an example have in common, whatever their case, spacing and labels."""
    return _folded(_texts(task, record))


def _held_out(task: str, records: Sequence[Record], share: float, seed: int) -> list[bool]:
    """Goes through the strata in turn, and holds a group out whenever that brings the count nearer to the share."""
    groups = defaultdict[Hashable, list[int]](list)
    for index, record in enumerate(records):
        groups[_folded(_subject(task, record))].append(index)
    members = list(groups.values())
    counts = Counter(name for record in records for name in _classes(record.label))
    strata = [_stratum([records[index].label for index in own], counts) for own in members]
    order = sorted(np.random.default_rng(seed).permutation(len(members)).tolist(), key=strata.__getitem__)
    is_held, owed, left = [False] * len(records), 0.0, counts.copy()
    for group in order:
        own = Counter(name for index in members[group] for name in _classes(records[index].label))
        owed += share * len(members[group])
        if owed >= len(members[group]) / 2 and all(left[name] > own[name] for name in own):  # training keeps each class
            owed -= len(members[group])
            left.subtract(own)
            for index in members[group]:
                is_held[index] = True
    if not any(is_held) or all(is_held):
        side = "all" if any(is_held) else "none"
        raise BertjaxError(f"data.eval_share={share} holds out {side} of the {len(records)} examples; change it")
    return is_held


def _stratum(labels: Sequence[Any], counts: Counter[str]) -> tuple[str, float]:
    """The rarest class among them, or the score."""
    rarest = min((name for label in labels for name in _classes(label)), key=lambda x: (counts[x], x), default="")
    return rarest, float(labels[0]) if isinstance(labels[0], int | float) else float(bool(labels[0]))


def _classes(label: Any) -> set[str]:
    """One label, a set of them, tags, or the types of entities."""
    parts = label if isinstance(label, tuple) else [label]
    return {name for part in parts if isinstance(name := getattr(part, "label", part), str)}


def _subject(task: str, record: Record) -> list[str]:
    """What must stay on one side: the questions about one passage, the pairs of one query, or else equal examples."""
    texts = _texts(task, record)
    return texts[1:] if task == "span" else texts[:1] if task in ("embed", "rerank") else texts


def _texts(task: str, record: Record) -> list[str]:
    if task == "span":  # without its id
        return [record.text.question, record.text.context]
    return list(strings_in(record.text))[: 2 if task == "embed" else None] or [repr(record.text)]


def _folded(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(" ".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts)
