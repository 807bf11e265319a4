"""Questions and their labels, whether they come from a file, a request or Python."""

import dataclasses
import itertools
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
# The origins of what tuning reads beside the user's examples
_A_NAME, SELF_TRAINING = "a label's name", "self-training's answers"


def as_label(value: Any, where: str) -> Label:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, str) and value.strip() and is_unicode(value):
        return str(value)
    raise BertjaxError(f"{where} must be a number or a string that is not blank, not {value!r:.60}")


def as_labels(values: Any, name: str) -> list[Label]:
    return [as_label(value, f"{name}[{index}]") for index, value in enumerate(as_list(values, name))]


def name_of(label: Label) -> str:
    """What labels are compared by: 1, 1.0 and "1" are one label."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def respelled(labels: Sequence[Label], known: Iterable[Label] = ()) -> list[Label]:
    """Labels that differ only in case or spacing get one spelling: a known label's, or else their commonest."""
    names = set(map(name_of, known))
    new = [label for label in labels if isinstance(label, str) and label not in names]
    usual = {folded(name): name for name in [*spellings(new).values(), *sorted(names)]}
    changed = {label: name for label in new if (name := usual[folded(label)]) != label}
    for label, name in itertools.islice(changed.items(), 1):
        notice_once(f"labels that differ only in case or spacing are one label, as {label!r} and {name!r} are")
    return [changed.get(label, label) if isinstance(label, str) else label for label in labels]


def with_labels_respelled(records: Sequence[Record], known: Iterable[Label] = ()) -> list[Record]:
    labels = respelled([record.label for record in records], known)
    return [record._replace(label=label) for record, label in zip(records, labels, strict=True)]


def number_labels(labels: Sequence[Label]) -> tuple[tuple[Label, ...], np.ndarray]:
    """The distinct labels as first written, sorted with numbers before strings, and each label's place among them."""
    firsts = {name_of(label): label for label in reversed(labels)}
    if len(firsts) < len(set(labels)):
        twice = {name_of(label) for label in labels if label != firsts[name_of(label)]}
        notice(f"the labels {some(sorted(twice))} come as numbers and as strings, and each counts as one label")
    distinct = tuple(sorted(firsts.values(), key=lambda label: (isinstance(label, str), label)))
    return distinct, find_labels(labels, distinct)


def find_labels(labels: Iterable[Label], distinct: Sequence[Label]) -> np.ndarray:
    """Each label's place in `distinct`, or -1."""
    places = {name_of(label): place for place, label in enumerate(distinct)}
    return np.array([places.get(name_of(label), -1) for label in labels], np.int32)


def _conflicts(texts: Iterable[str], labels: Iterable[Label]) -> list[str]:
    """The texts that come with more than one label."""
    found = defaultdict(set)
    for text, label in zip(texts, labels, strict=True):
        found[text].add(name_of(label))
    return [text for text, names in found.items() if len(names) > 1]


def report_conflicts(texts: Iterable[str], labels: Iterable[Label]) -> None:
    if conflicting := _conflicts(texts, labels):
        notice(f"these texts have more than one label, and count as an example of each: {some(conflicting)}")


def without_conflicts(records: Sequence[Record], *, quietly: bool = False) -> list[Record]:
    """Each text once, and none that has two labels: a loss would push it away from itself."""
    conflicting = _conflicts((record.text for record in records), (record.label for record in records))
    kept = {record.text: record for record in records}
    repeats = len(records) - len(kept)
    for text in conflicting:
        del kept[text]
    if repeats and not quietly:
        also = f", and the texts that have more than one label: {some(conflicting)}" if conflicting else ""
        notice(f"training leaves out {repeats} repeats of a text{also}")
    return list(kept.values())


def names_as_examples(records: Sequence[Record]) -> list[Record]:
    """Each label's name in words, as one more example. Names such as 7 or LABEL_7 say nothing, and are left out."""
    labels = dict.fromkeys(record.label for record in records)
    names = {label: re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", label).strip() for label in labels}
    letters = {label: re.sub(r"[\W\d]", "", name).lower() for label, name in names.items()}
    counts, texts = Counter(letters.values()), {record.text for record in records}
    telling = [label for label in labels if len(letters[label]) > 1 and counts[letters[label]] == 1]
    if unused := [label for label in labels if label not in telling]:
        notice(f"faq.label_names finds no words of their own in the labels {some(unused)}")
    return [Record(names[label], label, _A_NAME) for label in telling if names[label] not in texts]


def is_made_up(record: Record) -> bool:
    return record.origin.startswith((_A_NAME, SELF_TRAINING))


def read_questions(files: Inputs, data: DataConfig, *, labelled: bool | None) -> Iterator[Record]:
    """Single texts. A table with no label column has its `answer` column read as one. None reads labels if any."""
    for source in find_sources(files, data.encoding):
        has_labels, keys = True, data
        if is_plain_text(source, data):
            has_labels = source.path.name == "seq.in" and source.path.with_name("label").is_file()
        elif labelled is not False and source.listed is None and data.label is None:
            rows = (row for row in read_rows(source, data, False, lambda *_: {}) if not row.problem)
            for row in itertools.islice(rows, 1):
                if row.columns.find(LABELS) is None and (has_labels := row.columns.find(("answer",)) is not None):
                    keys = dataclasses.replace(data, label="answer")
        labelled = has_labels if labelled is None else labelled  # the first file decides for all
        for record in records_in(source, keys, labelled=labelled):
            if not isinstance(record.text, str):
                raise BertjaxError(f"{record.origin}: a question is one text, not a pair; set data.text to its column")
            yield record
