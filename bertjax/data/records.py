"""Texts and pairs of texts, with a label, a set of labels or a score."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.errors import BertjaxError, some
from bertjax.core.task import Record
from bertjax.data import cells
from bertjax.data.columns import LABEL_SETS, LABELS, MATCHES, NEGATIVE, SCORES, Columns, Row
from bertjax.data.decoding import notice_once
from bertjax.data.sources import Source, find_sources
from bertjax.data.tables import find_layout, read_rows, sample_of, to_records

_LabelReader = Callable[[Row], Any]
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_ROW_NUMBER = re.compile(r"|id|idx|index|unnamed:\d+")


def read_records(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Every record of these files in order. Labels are required if `labelled`, and not looked at otherwise."""
    for source in find_sources(files):
        yield from records_in(source, data, labelled=labelled)


def read_label_sets(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is a tuple of names, which may be empty."""
    return _read(files, data, _label_set_reader) if labelled else read_records(files, data, labelled=False)


def read_scored(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is a finite float."""
    return _read(files, data, _score_reader) if labelled else read_records(files, data, labelled=False)


def read_matches(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """An anchor, its positive and any hard negatives. The label is a score if there is a column of them."""
    for source in find_sources(files):
        rows, score = read_rows(source, data, False, _name_match), None
        if labelled:
            sample, rows = sample_of(rows)
            score = _score_reader(source, sample)
        yield from to_records(rows, functools.partial(_match, score=score))


def records_in(source: Source, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    rows = read_rows(source, data, labelled, _name_texts)
    return to_records(rows, lambda row: (_texts(row), cells.label(row.label(LABELS)) if labelled else None))


def records_from(texts: Iterable[Any]) -> Iterator[Record]:
    """Records from Python strings, pairs of them and dicts."""
    return read_records([Listed(texts)], DataConfig(), labelled=False)


def is_plain_text(source: Source, data: DataConfig) -> bool:
    return find_layout(source, data) == "text"


def _read(files: Inputs, data: DataConfig, reader: Callable[[Source, list[Row]], _LabelReader]) -> Iterator[Record]:
    """For labels whose reading depends on the rest of their column."""
    for source in find_sources(files):
        sample, rows = sample_of(read_rows(source, data, True, _name_texts))
        label = reader(source, sample)
        yield from to_records(rows, lambda row: (_texts(row), label(row)))  # noqa: B023


def _texts(row: Row) -> str | tuple[str, ...]:
    indices = row.columns.texts
    return row.text(indices[0]) if len(indices) == 1 else tuple(map(row.text, indices))


def _name_texts(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    texts = item[:-1] if labelled else item
    if len(texts) not in ((1, 2) if labelled else (2,)) or not all(isinstance(text, str) for text in texts):
        raise BertjaxError("(text, label) or (text, text, label)" if labelled else "a string or a pair of strings")
    return dict(zip([*("text", "text_pair")[: len(texts)], "label"], item, strict=False))


def _name_match(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    has_score = bool(item) and not isinstance(item[-1], str)
    texts = item[:-1] if has_score else item
    if len(texts) < 2:
        raise BertjaxError("two texts or more, and then a score or none")
    return {"anchor": texts[0], "positive": texts[1], "negatives": texts[2:]} | (
        {"score": item[-1]} if has_score else {}
    )


def _match(row: Row, score: _LabelReader | None) -> tuple[tuple[str, ...], float | None]:
    pair, negative_columns = _match_columns(row.columns)
    texts = [row.text(index) for index in pair]
    for index in negative_columns:
        cell = cells.nested(row.cells[index]) if row.columns.canonical[index].endswith("s") else row.cells[index]
        negatives = cell if isinstance(cell, list) else [cell]
        texts += [cells.text(negative, "negative") for negative in negatives if not cells.is_empty(negative)]
    has_score = row.columns.find(SCORES, row.columns.data.label) is not None if score else False
    return tuple(texts), score(row) if score and has_score else None


@functools.lru_cache
def _match_columns(columns: Columns) -> tuple[tuple[int, ...], list[int]]:
    if len(pair := columns.pair(MATCHES)) < 2:
        raise columns.missing("second text", "call two columns anchor and positive, or set data.text_pair")
    return pair, [index for index in columns.numbered(NEGATIVE) if index not in pair]


def _score_reader(source: Source, sample: list[Row]) -> _LabelReader:
    def written(row: Row) -> tuple[None, Any]:
        index = row.columns.find(SCORES, row.columns.data.label)
        return None, None if index is None else row.cells[index]

    mark = cells.decimal_mark(record.label for record in to_records(sample, written))
    return lambda row: cells.number(row.label(SCORES, "score"), mark)


def _label_set_reader(source: Source, sample: list[Row]) -> _LabelReader:
    """From a column of lists, or else from the columns that hold 0 and 1."""
    if not sample or sample[0].columns.data.label or _has_label_column(sample[0]):
        return lambda row: _label_set(row.label(LABEL_SETS))
    votes: dict[str, int] = {}
    for row in sample:
        for name, cell in zip(row.columns.names, row.cells, strict=False):
            votes[name] = votes.get(name, 0) + (0 if cells.is_empty(cell) else -1 if _flag(cell) is None else 1)

    @functools.lru_cache
    def label_columns(columns: Columns) -> list[int]:
        found = [index for index, name in enumerate(columns.names) if name.strip() in columns.data.labels] or [
            index
            for index, name in enumerate(columns.names)
            if votes.get(name, 0) >= 0
            and index not in columns.texts
            and not _ROW_NUMBER.fullmatch(columns.canonical[index])
        ]
        if not any(count > 0 for count in votes.values()) or not found:
            raise columns.missing("label column", "set data.label to its name, or give each label a column of 0 and 1")
        notice_once(f"{source.name}: the labels are the columns {some((columns.names[at] for at in found), 12)}")
        return found

    def read(row: Row) -> tuple[str, ...]:
        flags = {row.columns.names[index].strip(): row.cells[index] for index in label_columns(row.columns)}
        for name, cell in flags.items():
            if _flag(cell) is None:
                raise BertjaxError(
                    f"{name!r} is {cells.shown(cell)}, not 0 or 1; data.labels can list the label columns"
                )
        return tuple(name for name, cell in flags.items() if _flag(cell))

    return read


def _has_label_column(row: Row) -> bool:
    return next(to_records([row], lambda row: (None, row.columns.find(LABEL_SETS)))).label is not None


def _flag(cell: Any) -> bool | None:
    return _FLAGS.get(str(cell).strip().lower().removesuffix(".0"))


def _label_set(cell: Any) -> tuple[str, ...]:
    items = cells.nested(cell)
    if not isinstance(items, list):
        written = cells.text(cell, "label").strip()
        written = written[1:-1] if written[:1] + written[-1:] == "[]" else written
        items = written.split(next((mark for mark in "|;" if mark in written), ","))
    names = [cells.label(item) for item in items if item is None or not cells.is_empty(item)]
    if len(names) > 2 and set(names) <= {"0", "1"}:  # one flag a class, as no set repeats a name
        return tuple(str(index) for index, name in enumerate(names) if name == "1")
    return tuple(dict.fromkeys(names))
