"""Questions and their labels, whether they come from a file, a request or Python."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice, notice_once
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Record
from bertjax.readers.columns import LABELS
from bertjax.readers.decoding import is_unicode
from bertjax.readers.records import is_plain_text, records_in
from bertjax.readers.sources import find_sources
from bertjax.readers.tables import read_rows
from bertjax.retrieval.arguments import as_list
from bertjax.tasks.labels import folded, spellings

Label = str | int | float
# These are the origins of what tuning reads beside the user's examples.
_A_NAME = "a label's name"
SELF_TRAINING = "self-training's answers"


def as_label(value: Any, where: str) -> Label:
    """Return the value as a plain string or number, or refuse it."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, str) and value.strip() and is_unicode(value):
        return str(value)
    raise BertjaxError(f"{where} must be a number or a string that is not blank, not {value!r:.60}")


def as_labels(values: Any, name: str) -> list[Label]:
    """Return one label or several as a list."""
    return [as_label(value, f"{name}[{index}]") for index, value in enumerate(as_list(values, name))]


def name_of(label: Label) -> str:
    """Return what labels are compared by: 1, 1.0 and "1" are one label."""
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)


def respelled(labels: Sequence[Label], known: Iterable[Label] = ()) -> list[Label]:
    """Give labels that differ only in case or spacing one spelling: a known label's, or else their commonest."""
    known_names = set(map(name_of, known))
    new = [label for label in labels if isinstance(label, str) and label not in known_names]
    spelling_of = {folded(name): name for name in [*spellings(new).values(), *sorted(known_names)]}
    changes: dict[Label, Label] = {}
    for label in new:
        spelling = spelling_of[folded(label)]
        if spelling != label:
            changes[label] = spelling
    if changes:
        before, after = next(iter(changes.items()))
        notice_once(f"labels that differ only in case or spacing are one label, as {before!r} and {after!r} are")
    return [changes.get(label, label) for label in labels]


def with_labels_respelled(records: Sequence[Record], known: Iterable[Label] = ()) -> list[Record]:
    """Return the records with their labels `respelled`."""
    labels = respelled([record.label for record in records], known)
    return [record._replace(label=label) for record, label in zip(records, labels, strict=True)]


def number_labels(labels: Sequence[Label]) -> tuple[tuple[Label, ...], np.ndarray]:
    """Return the distinct labels as first written, sorted with numbers first, and each label's place among them."""
    first_by_name = {name_of(label): label for label in reversed(labels)}
    if len(first_by_name) < len(set(labels)):
        mixed = {name_of(label) for label in labels if label != first_by_name[name_of(label)]}
        notice(f"the labels {some(sorted(mixed))} come as numbers and as strings, and each counts as one label")
    distinct = tuple(sorted(first_by_name.values(), key=lambda label: (isinstance(label, str), label)))
    return distinct, find_labels(labels, distinct)


def find_labels(labels: Iterable[Label], distinct: Sequence[Label]) -> np.ndarray:
    """Return each label's place in `distinct`, or -1."""
    places = {name_of(label): place for place, label in enumerate(distinct)}
    return np.array([places.get(name_of(label), -1) for label in labels], np.int32)


def report_conflicts(texts: Iterable[str], labels: Iterable[Label]) -> None:
    """Remark on the texts that come with more than one label."""
    conflicting = _conflicts(texts, labels)
    if conflicting:
        notice(f"these texts have more than one label, and count as an example of each: {some(conflicting)}")


def without_conflicts(records: Sequence[Record], *, quietly: bool = False) -> list[Record]:
    """Keep each text once, and none that has two labels: a loss would push it away from itself."""
    conflicting = _conflicts((record.text for record in records), (record.label for record in records))
    kept = {record.text: record for record in records}
    repeats = len(records) - len(kept)
    for text in conflicting:
        del kept[text]
    if repeats and not quietly:
        message = f"training leaves out {repeats} repeats of a text"
        if conflicting:
            message += f", and the texts that have more than one label: {some(conflicting)}"
        notice(message)
    return list(kept.values())


def names_as_examples(records: Sequence[Record]) -> list[Record]:
    """Return each label's name in words, as one more example. Names such as 7 or LABEL_7 say nothing, and get none."""
    labels = dict.fromkeys(record.label for record in records)
    words = {label: re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", label).strip() for label in labels}
    letters = {label: re.sub(r"[\W\d]", "", words[label]).lower() for label in labels}
    labels_with_letters = Counter(letters.values())
    telling = [label for label in labels if len(letters[label]) > 1 and labels_with_letters[letters[label]] == 1]
    unused = [label for label in labels if label not in telling]
    if unused:
        notice(f"faq.label_names finds no words of their own in the labels {some(unused)}")
    texts = {record.text for record in records}
    return [Record(words[label], label, _A_NAME) for label in telling if words[label] not in texts]


def is_made_up(record: Record) -> bool:
    """Say whether the record is one that tuning added to the user's examples."""
    return record.origin.startswith((_A_NAME, SELF_TRAINING))


def read_questions(files: Inputs, data: DataConfig, *, labelled: bool | None) -> Iterator[Record]:
    """Read single texts. With `labelled=None`, they have labels if the first file does.

    A table with no label column has its `answer` column read as one.
    """
    for source in find_sources(files, data.encoding):
        has_labels = True
        keys = data
        if is_plain_text(source, data):
            has_labels = source.path.name == "seq.in" and source.path.with_name("label").is_file()
        elif labelled is not False and source.listed is None and data.label is None:
            rows = read_rows(source, data, False, lambda *_: {})
            first = next((row for row in rows if not row.problem), None)
            if first is not None and first.columns.find(LABELS) is None:
                has_labels = first.columns.find(("answer",)) is not None
                if has_labels:
                    keys = dataclasses.replace(data, label="answer")
        if labelled is None:
            labelled = has_labels
        for record in records_in(source, keys, labelled=labelled):
            if not isinstance(record.text, str):
                raise BertjaxError(f"{record.origin}: a question is one text, not a pair; set data.text to its column")
            yield record


def _conflicts(texts: Iterable[str], labels: Iterable[Label]) -> list[str]:
    """Return the texts that come with more than one label."""
    names_by_text = defaultdict(set)
    for text, label in zip(texts, labels, strict=True):
        names_by_text[text].add(name_of(label))
    return [text for text, names in names_by_text.items() if len(names) > 1]
