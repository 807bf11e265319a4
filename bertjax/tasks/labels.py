"""A model's label names, and which of them a file's labels mean."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError, some, suggest
from bertjax.base.files import read_json, read_text
from bertjax.base.notices import notice
from bertjax.core.data_config import DataConfig
from bertjax.core.task import Record
from bertjax.readers.records import ClassName

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_SPACING = re.compile(r"(?<!\d) | (?!\d)")  # 1 2 is not 12


def given_labels(data: DataConfig) -> tuple[str, ...]:
    """Return `data.labels`, which is the names in order or one file that has them as lines or as a JSON array."""
    names = data.labels
    if len(names) == 1:
        path = Path(names[0]).expanduser()
        items = read_json(path, list) if path.suffix == ".json" else read_text(path).rstrip().splitlines()
        names = tuple(str(item).strip() for item in items)
    if "" in names or len(set(names)) < len(names):
        raise BertjaxError(f"data.labels must not have an empty or repeated name: {some(names)}")
    return names


def with_names(records: Iterator[Record], data: DataConfig) -> Iterator[Record]:
    """Where `data.labels` is given, a label that is a number stands for the name in that place."""
    names = given_labels(data)
    meanings = {str(index): name for index, name in enumerate(names)} | dict(zip(names, names, strict=True))

    def rename(label: Any) -> Any:
        if isinstance(label, ClassName) and set(names).isdisjoint(label.id.names):
            label = str(label.id)
        return tuple(map(rename, label)) if type(label) is tuple else meanings.get(label, label)

    return (record._replace(label=rename(record.label)) for record in records) if names else records


def name_classes(labels: Sequence[str], data: DataConfig) -> tuple[str, ...]:
    """Return a model's labels, with `data.labels` in place of mere placeholders."""
    names = given_labels(data)
    if not (names and labels and _are_placeholders(labels)):
        return tuple(labels)
    if len(names) != len(labels):
        raise BertjaxError(f"data.labels has {len(names)} names, and the model has {len(labels)} classes")
    return names


def folded(label: str) -> str:
    """Return what labels that differ only in case or spacing have in common."""
    return _SPACING.sub("", unicodedata.normalize("NFC", " ".join(label.split())).casefold())


def spellings(labels: Iterable[str]) -> dict[str, str]:
    """Return for each label the commonest of the ways in which it was typed. `labels` may be a Counter."""
    counts = Counter(labels)
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual.setdefault(folded(label), label)
    return {label: usual[folded(label)] for label in counts}


def choose_labels(found: Collection[str], data: DataConfig, previous: tuple[str, ...]) -> tuple[str, ...]:
    """Return `data.labels`; else the checkpoint's labels, if it knows all that were found; else those found, sorted."""
    if data.labels:
        return given_labels(data)
    if named := [label for label in found if isinstance(label, ClassName)]:
        return _of_named_classes(named, found, previous)
    if set(found) <= set(previous) or set(found) == set(_indices(previous)):
        return previous
    names = _without_lookalikes(found)
    known = list(map(folded, previous))
    if names.keys() <= set(known) and len(set(known)) == len(known):
        return tuple(names.get(folded(label), label) for label in previous)
    if listed := [label for label in found if label.startswith(("['", '["'))]:
        remedy = "set task=multilabel, or list them in data.labels to make each list one class"
        raise BertjaxError(f"the labels are lists, such as {listed[0]:.60}; {remedy}")
    labels = sorted(names.values())
    if not all(map(_NUMBER.fullmatch, labels)):
        return tuple(labels)
    if any("." in label for label in labels):
        notice(f"the labels look like scores, and each of the {len(labels)} values becomes a class; see task=regress")
    return tuple(sorted(labels, key=float))


def is_alphabetical(labels: Sequence[str], found: Collection[str], data: DataConfig, previous: Any) -> bool:
    """Say whether nothing but the alphabet gave these labels their order. `previous` is the checkpoint's task."""
    if data.labels or all(map(_NUMBER.fullmatch, labels)):
        return False
    if list(map(folded, labels)) == list(map(folded, previous.labels)):
        return previous.alphabetical
    return not any(isinstance(label, ClassName) for label in found)


def match_labels(labels: Sequence[str], found: Iterable[tuple[str, str]], alphabetical: bool = False) -> dict[str, int]:
    """Return the class of each (label, origin) found.

    Names are matched first. Integers that match no name are indices, unless the labels' order is `alphabetical`.
    """
    origins = dict(reversed(list(found)))
    numbers: dict[str, str] = {label: str(label.id) for label in origins if isinstance(label, ClassName)}
    if numbers and set(map(folded, labels)).isdisjoint(map(folded, origins)):
        as_numbers = ((numbers.get(label, label), origin) for label, origin in origins.items())
        by_number = match_labels(labels, as_numbers, alphabetical)
        return {label: by_number[numbers.get(label, label)] for label in origins}
    classes = {label: index for index, label in enumerate(labels)}
    if origins and all(map(str.isdecimal, origins)) and not any(map(_NUMBER.fullmatch, labels)):
        if alphabetical:
            problem = f"the labels are numbers, and the model's are the names {some(labels)}, which it only sorted"
            remedy = "list the names in data.labels, in the order of their numbers"
            raise BertjaxError(f"{next(reversed(origins.values()))}: {problem}; {remedy}")
        notice(f"the labels are numbers, so they are read as indices into {some(labels)}")
        classes = _indices(labels)
    counts = Counter(map(folded, classes))
    alike = {folded(label): index for label, index in classes.items() if counts[folded(label)] == 1}
    classes |= {label: alike[folded(label)] for label in origins if folded(label) in alike}
    for label, origin in reversed(origins.items()):
        if label not in classes:
            hint = suggest(label, labels)
            if _are_placeholders(labels) and not label.isdecimal():
                hint = "the model's classes have no names, so list them in data.labels"
            raise BertjaxError(f"{origin}: the label {label!r} was not seen in training; {hint}")
    return classes


def _of_named_classes(named: list[ClassName], found: Collection[str], previous: tuple[str, ...]) -> tuple[str, ...]:
    """A data set's own classes keep their order, and any other labels follow them."""
    if set(map(folded, found)) <= set(map(folded, previous)) and not _are_placeholders(previous):
        return previous
    declared = set(map(folded, named))
    others = [label for key, label in _without_lookalikes(found).items() if key not in declared]
    return *map(str, sorted(named, key=lambda label: label.id)), *sorted(others)


def _without_lookalikes(found: Collection[str]) -> dict[str, str]:
    """Return one spelling of each label, by its folded form."""
    usual = spellings(found)
    if merged := sorted(label for label, name in usual.items() if label != name):
        example = f"{merged[0]!r} and {usual[merged[0]]!r}"
        remedy = "to keep them apart, list all the labels in data.labels"
        notice(f"labels that differ only in case or spacing are one label, as {example} are; {remedy}")
    return {folded(name): name for name in usual.values()}


def _are_placeholders(labels: Sequence[str]) -> bool:
    return [label.removeprefix("LABEL_") for label in labels] == list(_indices(labels))


def _indices(labels: Collection[str]) -> dict[str, int]:
    return {str(index): index for index in range(len(labels))}
