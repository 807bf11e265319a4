"""Texts and pairs of texts, with a label, a set of labels or a score."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bertjax.base.errors import BertjaxError, about
from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import LABELS, MATCHES, NEGATIVE, SCORES, Columns, Row
from bertjax.readers.decoding import notice_once
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import find_layout, read_rows, sample_of, to_records

_LabelReader = Callable[[Row], Any]


def read_records(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Every record of these files in order. Labels are required if `labelled`, and not looked at otherwise."""
    for source in find_sources(files):
        yield from records_in(source, data, labelled=labelled)


def read_scored(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is a finite float."""
    return read_by_column(files, data, _score_reader) if labelled else read_records(files, data, labelled=False)


def read_matches(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """An anchor, its positive and any hard negatives. The label is a score if there is a column of them."""
    for source in find_sources(files):
        yield from _matches_in(source, data, labelled)


def records_in(source: Source, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    rows = read_rows(source, data, labelled, _name_texts)
    records = to_records(rows, lambda row: (_texts(row), cells.label(row.label(LABELS)) if labelled else None))
    return _noting_lookalikes(records) if labelled else records


def records_from(texts: Iterable[Any]) -> Iterator[Record]:
    """Records from Python strings, pairs of them and dicts."""
    return read_records([Listed(texts)], DataConfig(), labelled=False)


def is_plain_text(source: Source, data: DataConfig) -> bool:
    return find_layout(source, data) == "text"


def read_by_column(
    files: Inputs, data: DataConfig, reader: Callable[[Source, list[Row]], _LabelReader]
) -> Iterator[Record]:
    """For labels whose reading depends on the rest of their column."""
    for source in find_sources(files):
        sample, rows = sample_of(read_rows(source, data, True, _name_texts))
        label = reader(source, sample)
        yield from to_records(rows, lambda row: (_texts(row), label(row)))  # noqa: B023


def _noting_lookalikes(records: Iterator[Record]) -> Iterator[Record]:
    """Labels that differ only in how they were typed stay apart, which may not be what was meant."""
    seen, spellings = set(), dict[str, str]()
    for record in records:
        if (label := record.label) not in seen:
            seen.add(label)
            if (other := spellings.setdefault(_folded(label), label)) != label:
                notice_once(f"{record.origin}: the labels {label!r} and {other!r} are taken as different classes")
        yield record


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().replace(" ", "_").rstrip(".")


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


def _matches_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    rows = read_rows(source, data, False, _name_match)
    if not labelled:
        return to_records(rows, lambda row: (_match(row), None))
    sample, rows = sample_of(rows)
    score = _score_reader(source, sample)
    return to_records(rows, lambda row: (_match(row), None if _score_column(row) is None else score(row)))


def _match(row: Row) -> tuple[str, ...]:
    pair, negative_columns = _match_columns(row.columns)
    texts = [row.text(index) for index in pair]
    for index in negative_columns:
        cell = cells.nested(row.cells[index]) if row.columns.canonical[index].endswith("s") else row.cells[index]
        negatives = cell if isinstance(cell, list) else [cell]
        texts += [cells.text(negative, "negative") for negative in negatives if not cells.is_empty(negative)]
    return tuple(texts)


@functools.lru_cache
def _match_columns(columns: Columns) -> tuple[tuple[int, ...], list[int]]:
    if len(pair := columns.pair(MATCHES)) < 2:
        raise columns.missing("second text", "call two columns anchor and positive, or set data.text_pair")
    return pair, [index for index in columns.numbered(NEGATIVE) if index not in pair]


def _score_column(row: Row) -> int | None:
    return row.columns.find(SCORES, row.columns.data.label)


def _score_reader(source: Source, sample: list[Row]) -> _LabelReader:
    written = []
    for row in sample:
        with about(row.origin):
            if (index := _score_column(row)) is not None:
                written.append(row.cells[index])
    mark = cells.decimal_mark(written)
    return lambda row: cells.number(row.label(SCORES, "score"), mark)
