"""Texts and pairs of texts, with a label, a set of labels or a score."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice_once
from bertjax.core.data_config import ClassId, DataConfig, Inputs, Listed
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import LABELS, SCORES, Row, Wanted
from bertjax.readers.matches import Matches, has_negatives
from bertjax.readers.rows import sample_of, to_records
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import find_layout, read_rows

_MATCH_SCORES = (*SCORES, "is_duplicate")
_LabelReader = Callable[[Row], Any]


class ClassName(str):
    """A label that the data gave as a number, beside the names of its classes."""

    id: ClassId

    def __int__(self) -> int:
        """For a user's task that takes the label as the number that it was."""
        return int(self.id)

    def __float__(self) -> float:
        return float(self.id)


def class_label(cell: Any) -> str:
    if not isinstance(cell, ClassId) or not 0 <= cell < len(cell.names):
        return cells.label(cell)
    name = ClassName(cells.label(cell.names[cell]))
    name.id = cell
    return name


def read_records(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Every record of these files in order. Labels are required if `labelled`, and not looked at otherwise."""
    for source in find_sources(files, data.encoding):
        yield from records_in(source, data, labelled=labelled)


def read_scored(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is a finite float. Where there are none, a query's positives score 1 and its negatives 0."""
    for source in find_sources(files, data.encoding):
        yield from _scored_in(source, data, labelled)


def read_matches(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """An anchor, its positive and any hard negatives. The label is a score if there is a column of them."""
    for source in find_sources(files, data.encoding):
        yield from _matches_in(source, data, labelled)


def records_in(source: Source, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    rows = read_rows(source, data, labelled, _name_texts)
    return to_records(source, rows, data, labelled, lambda row: (_texts(row), _label(row) if labelled else None))


def records_from(texts: Iterable[Any]) -> Iterator[Record]:
    """Records from Python strings, pairs of them and dicts."""
    return read_records([Listed(texts)], DataConfig(), labelled=False)


def is_plain_text(source: Source, data: DataConfig) -> bool:
    return find_layout(source, data) == "text"


def read_by_column(
    files: Inputs, data: DataConfig, reader: Callable[[Source, list[Row]], _LabelReader], wanted: Wanted
) -> Iterator[Record]:
    """For labels whose reading depends on the rest of their column."""
    for source in find_sources(files, data.encoding):
        sample, rows = sample_of(read_rows(source, data, True, _name_texts, wanted))
        label = reader(source, sample)
        yield from to_records(source, rows, data, True, lambda row: (_texts(row), label(row)))  # noqa: B023


def _label(row: Row) -> str:
    cell = row.label(LABELS)
    if isinstance(cell, int) or (isinstance(cell, str) and not cell.startswith("{")):
        return class_label(cell)
    if (flags := cells.by_class(cell)) is not None:
        cell = cells.true_classes(flags)
        if len(flags) == 1 and not cell:
            raise BertjaxError(f"the text is not {next(iter(flags))!r}, and has no other class; set task=multilabel")
    if not isinstance(cell, list | tuple):
        return class_label(cell)
    if not cell:
        raise BertjaxError("the text has no label")
    if len(cell) > 1:  # annotation tools write one label as a list too
        raise BertjaxError(f"the label is {cells.shown(cell)}; for any number of labels a text, set task=multilabel")
    return class_label(cell[0])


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
    fields = {"anchor": texts[0], "positive": texts[1], "negatives": texts[2:]}
    return fields | {"score": item[-1]} if has_score else fields


def _scored_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    rows = read_rows(source, data, labelled, _name_texts, "score")
    sample, rows = sample_of(rows) if labelled else ([], rows)
    score = _score_reader(sample, SCORES)
    matches = _matches(source, data, labelled)
    is_single = not labelled and data.text and not data.text_pair

    def convert(row: Row) -> tuple[list[Any], list[float | None]]:
        if is_single or not has_negatives(row.columns) or data.label or row.columns.find(SCORES) is not None:
            return [_texts(row)], [score(row) if labelled else None]
        if not labelled:
            return matches.pairs(row), [None]
        query = matches.anchor(row)
        positives = [text for text in matches.positives(row) if text.strip()]
        negatives = matches.negatives(row)
        if not positives and not negatives:
            raise BertjaxError("the query has no passages")
        return [(query, text) for text in (*positives, *negatives)], [*[1.0] * len(positives), *[0.0] * len(negatives)]

    for texts, scores, origin in to_records(source, rows, data, labelled, convert):
        yield from (Record(text, score, origin) for text, score in zip(texts, scores, strict=True))


def _matches_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    """A score ranks pairs and has no use for negatives. Given both, the negatives count, unless `data.label` is set."""
    sample, rows = sample_of(read_rows(source, data, labelled, _name_match, "positives"))
    score = _score_reader(sample, _MATCH_SCORES)
    matches = _matches(source, data, labelled)
    has_both = False
    for row in sample:
        with contextlib.suppress(BertjaxError):  # the row's own turn will come
            has_both |= row.columns.find(_MATCH_SCORES, data.label) is not None and bool(matches.negatives(row))
    is_scored = labelled and bool(data.label or not has_both)
    if is_scored and has_both:
        notice_once(f"{source.name}: the pairs are ranked by their scores, so their negatives are not used")

    def convert(row: Row) -> tuple[Sequence[tuple[str, ...]], float | None]:
        pairs = matches.pairs(row)
        negatives = matches.negatives(row)
        if is_scored and row.columns.find(_MATCH_SCORES, data.label) is not None:
            return pairs, score(row)
        if labelled and not all(map(str.strip, pairs[0])):
            raise BertjaxError("one text of the pair is empty, so it matches nothing; fill it in")
        return [(*pair, *negatives) for pair in pairs], None

    records = to_records(source, rows, data, labelled, convert)
    return (record._replace(text=texts) for record in records for texts in record.text)


def _matches(source: Source, data: DataConfig, labelled: bool) -> Matches:
    return Matches(source, labelled, is_spreadsheet=find_layout(source, data) in ("delimited", "xlsx"))


def _score_reader(sample: list[Row], names: Sequence[str]) -> _LabelReader:
    def written(row: Row) -> Any:
        cell = row.label(names, "score")
        return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell  # as annotation tools write it

    column = []
    for row in sample:
        with contextlib.suppress(BertjaxError):
            column.append(written(row))
    mark = cells.decimal_mark(column)
    return lambda row: cells.number(written(row), mark)
