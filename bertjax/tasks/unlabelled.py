"""Whether -1 or - marks a row that has no label, as in SNLI and GLUE, or is a class like any other."""

import statistics
from collections import Counter
from collections.abc import Sequence

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.data_config import DataConfig
from bertjax.core.task import Record
from bertjax.readers.records import ClassName

_MARKS = frozenset(("-1", "-"))
_MOST_MARKED = 0.1  # of the rows; SNLI and MultiNLI mark under 0.02


def marks_in(counts: Counter[str]) -> set[str]:
    """Return the labels of a training set that mean "no label". With labels such as -1, 0 and 1, -1 is a class."""
    others = counts.keys() - _MARKS
    are_names = all(isinstance(label, ClassName) or label[0].isalpha() for label in others)
    are_indices = others == set(map(str, range(len(others))))
    if others == {"0", "1"} and "-1" in counts:
        _report_class("-1")
    if len(others) < 2 or not (are_names or (are_indices and len(others) > 2)):
        return set()
    marks = set()
    for mark in sorted(_MARKS & counts.keys()):
        if _is_convention(others):
            marks.add(mark)
        elif _is_as_common_as_a_class(mark, counts):
            _report_class(mark)
        elif counts[mark] < _MOST_MARKED * counts.total():
            marks.add(mark)
        else:
            problem = f"{_holding(mark, counts)}: too many to leave out unasked, and few for a class"
            raise BertjaxError(f"{problem}; list the classes in data.labels, with {mark} if it is one")
    return marks


def without_marked(records: list[Record], labels: Sequence[str], data: DataConfig) -> list[Record]:
    """Return the records that have a label, for a model with these `labels`."""
    counts = Counter(record.label for record in records)
    marks = counts.keys() & (_MARKS - set(labels))
    if not marks or counts.keys() in ({"-1", "1"}, {"-", "+"}):
        return records
    left_out = [record for record in records if record.label in marks]
    _, mark, origin = left_out[0]
    if len(left_out) == len(records):
        raise BertjaxError(f"{origin}: every label is {mark}, which marks a row that has none; use predict")
    if not (data.labels or _is_convention({*labels, *counts} - _MARKS)):
        _check_are_few(marks, counts, origin)
    remedy = "to train on it as a class, list it in data.labels"
    notice(f"left out {len(left_out)} rows whose label, {mark}, means none, the first at {origin}; {remedy}")
    return [record for record in records if record.label not in marks]


def _check_are_few(marks: set[str], counts: Counter[str], origin: str) -> None:
    for mark in sorted(marks):
        if counts[mark] > 1 and _is_as_common_as_a_class(mark, counts):
            remedy = "if it means no label, list the model's classes in data.labels; otherwise train with it as a class"
            raise BertjaxError(f"{origin}: {_holding(mark, counts)}, and is not among the model's classes; {remedy}")


def _is_convention(others: set[str]) -> bool:
    """A data set that lists its classes leaves no doubt, and neither do those of inference."""
    return any(isinstance(label, ClassName) or label.casefold().startswith("entail") for label in others)


def _is_as_common_as_a_class(mark: str, counts: Counter[str]) -> bool:
    return counts[mark] >= statistics.median(counts[label] for label in counts.keys() - _MARKS) / 2


def _holding(mark: str, counts: Counter[str]) -> str:
    return f"the label {mark} is on {counts[mark]:,} of the {counts.total():,} rows"


def _report_class(mark: str) -> None:
    notice(
        f"the label {mark} is taken for a class; if it marks rows that have no label, list the others in data.labels"
    )
