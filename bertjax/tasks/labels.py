"""A model's label names, and which of them a file's labels mean."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError, some, suggest
from bertjax.base.files import read_json, read_text
from bertjax.base.notices import notice
from bertjax.core.data_config import DataConfig
from bertjax.core.task import Record
from bertjax.data.records import ClassName

UNLABELLED = {"-1", "-"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def given_labels(data: DataConfig) -> tuple[str, ...]:
    """`data.labels`: the names in order, or one file that has them as lines or as a JSON array."""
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
    """A model's labels, with `data.labels` in place of mere placeholders."""
    names = given_labels(data)
    if not (names and labels and _are_placeholders(labels)):
        return tuple(labels)
    if len(names) != len(labels):
        raise BertjaxError(f"data.labels has {len(names)} names, and the model has {len(labels)} classes")
    return names


def choose_labels(found: Collection[str], data: DataConfig, previous: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `data.labels`; else the checkpoint's, if it knows all that were found; else those found, sorted."""
    if data.labels:
        return given_labels(data)
    if named := [label for label in found if isinstance(label, ClassName)]:
        is_known = {label.casefold() for label in found} <= {label.casefold() for label in previous}
        if is_known and not _are_placeholders(previous):
            return previous
        return (*map(str, sorted(named, key=lambda label: label.id)), *sorted(set(found) - set(named)))
    if set(found) <= set(previous) or set(found) == set(_indices(previous)):
        return previous
    if any(label.startswith(("['", '["')) for label in found):
        notice("the labels look like lists, and each list becomes one class; see task=multilabel")
    if not all(map(_NUMBER.fullmatch, found)):
        return tuple(sorted(found))
    if any("." in label for label in found):
        notice(f"the labels look like scores, and each of the {len(found)} values becomes a class; see task=regress")
    return tuple(sorted(sorted(found), key=float))


def unlabelled_marks(found: Collection[str]) -> set[str]:
    """SNLI and GLUE mark a row that has no label with - or -1. Beside -2 or +, or 0 and 1 alone, they are classes."""
    others = set(found) - UNLABELLED
    are_names = all(isinstance(label, ClassName) or label[0].isalpha() for label in others)
    if are_names or (others == set(_indices(others)) and len(others) > 2):
        return UNLABELLED.intersection(found) if len(others) > 1 else set()
    if others == {"0", "1"} and "-1" in found:
        notice("the label -1 is taken for a class; if it marks rows that have no label, list the others in data.labels")
    return set()


def match_labels(labels: Sequence[str], found: Iterable[tuple[str, str]]) -> dict[str, int]:
    """The class of each (label, origin) found. Names are matched first; integers that match no name are indices."""
    origins = dict(reversed(list(found)))
    numbers: dict[str, str] = {label: str(label.id) for label in origins if isinstance(label, ClassName)}
    if numbers and {label.casefold() for label in labels}.isdisjoint(label.casefold() for label in origins):
        by_number = match_labels(labels, ((numbers.get(label, label), origin) for label, origin in origins.items()))
        return {label: by_number[numbers.get(label, label)] for label in origins}
    classes = {label: index for index, label in enumerate(labels)}
    if origins and all(map(str.isdecimal, origins)) and not any(map(_NUMBER.fullmatch, labels)):
        notice(f"the labels are numbers, so they are read as indices into {some(labels)}")
        classes = _indices(labels)
    by_any_case = {label.casefold(): index for label, index in classes.items()}
    if len(by_any_case) == len(classes):  # published models often shout their labels
        classes |= {label: by_any_case[label.casefold()] for label in origins if label.casefold() in by_any_case}
    for label, origin in reversed(origins.items()):
        if label not in classes:
            hint = suggest(label, labels)
            if _are_placeholders(labels) and not label.isdecimal():
                hint = "the model's classes have no names, so list them in data.labels"
            raise BertjaxError(f"{origin}: the label {label!r} was not seen in training; {hint}")
    return classes


def _are_placeholders(labels: Sequence[str]) -> bool:
    return [label.removeprefix("LABEL_") for label in labels] == list(_indices(labels))


def _indices(labels: Collection[str]) -> dict[str, int]:
    return {str(index): index for index in range(len(labels))}
