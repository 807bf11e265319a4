"""Read texts and pairs of texts, each with a label or a score."""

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
    """This is the name of a class that the data gave as a number, beside a list of the classes' names."""

    id: ClassId

    def __int__(self) -> int:
        """Return the number, for a user's task that takes the label as one."""
        return int(self.id)

    def __float__(self) -> float:
        return float(self.id)


def class_label(cell: Any) -> str:
    """Return the cell as a label, by its class's name if the data has a list of names."""
    if not isinstance(cell, ClassId) or not 0 <= cell < len(cell.names):
        return cells.label(cell)
    name = ClassName(cells.label(cell.names[cell]))
    name.id = cell
    return name


def read_records(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Yield the files' records in order. Labels are required if `labelled`, and are not looked at otherwise."""
    for source in find_sources(files, data.encoding):
        yield from records_in(source, data, labelled=labelled)


def read_scored(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Yield records whose label is a finite float. With no scores, a query's positives get 1 and its negatives 0."""
    for source in find_sources(files, data.encoding):
        yield from _scored_in(source, data, labelled)


def read_matches(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Yield records of an anchor, its positive and any hard negatives. The label is the score, if there is one."""
    for source in find_sources(files, data.encoding):
        yield from _matches_in(source, data, labelled)


def records_in(source: Source, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Return the records of one source."""

    def convert(row: Row) -> tuple[Any, str | None]:
        return _texts(row), _label(row) if labelled else None

    return to_records(source, read_rows(source, data, labelled, _name_texts), data, labelled, convert)


def records_from(texts: Iterable[Any]) -> Iterator[Record]:
    """Return the records of Python strings, pairs of them and dicts."""
    return read_records([Listed(texts)], DataConfig(), labelled=False)


def is_plain_text(source: Source, data: DataConfig) -> bool:
    """Say whether the source has one text a line and no columns."""
    return find_layout(source, data) == "text"


def read_by_column(
    files: Inputs, data: DataConfig, reader: Callable[[Source, list[Row]], _LabelReader], wanted: Wanted
) -> Iterator[Record]:
    """Yield records whose labels depend on the rest of their column. `reader` sees each source's first rows."""
    for source in find_sources(files, data.encoding):
        sample, rows = sample_of(read_rows(source, data, True, _name_texts, wanted))
        label = reader(source, sample)
        yield from to_records(source, rows, data, True, lambda row: (_texts(row), label(row)))  # noqa: B023


def _label(row: Row) -> str:
    """Return the row's one class, which may be written as a list of one or as a flag for each class."""
    cell = row.label(LABELS)
    if isinstance(cell, int) or (isinstance(cell, str) and not cell.startswith("{")):
        return class_label(cell)
    flags = cells.by_class(cell)
    if flags is not None:
        cell = cells.true_classes(flags)
        if len(flags) == 1 and not cell:
            raise BertjaxError(f"the text is not {next(iter(flags))!r}, and has no other class; set task=multilabel")
    if not isinstance(cell, list | tuple):
        return class_label(cell)
    if not cell:
        raise BertjaxError("the text has no label")
    if len(cell) > 1:
        raise BertjaxError(f"the label is {cells.shown(cell)}; for any number of labels a text, set task=multilabel")
    return class_label(cell[0])  # annotation tools write one label as a list too


def _texts(row: Row) -> str | tuple[str, ...]:
    indices = row.columns.texts
    if len(indices) == 1:
        return row.text(indices[0])
    return tuple(map(row.text, indices))


def _name_texts(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    """Name the parts of a tuple of texts. The error says what the tuple must be."""
    match list(item):
        case [str(text), label] if labelled:
            return {"text": text, "label": label}
        case [str(text), str(text_pair), label] if labelled:
            return {"text": text, "text_pair": text_pair, "label": label}
        case [str(text), str(text_pair)]:
            return {"text": text, "text_pair": text_pair}
    if labelled:
        raise BertjaxError("(text, label) or (text, text, label)")
    raise BertjaxError("a string or a pair of strings")


def _name_match(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    """Name the parts of a tuple of an anchor, its positive, any negatives and perhaps a score."""
    has_score = bool(item) and not isinstance(item[-1], str)
    texts = item[:-1] if has_score else item
    if len(texts) < 2:
        raise BertjaxError("two texts or more, and then a score or none")
    fields = {"anchor": texts[0], "positive": texts[1], "negatives": texts[2:]}
    if has_score:
        fields["score"] = item[-1]
    return fields


def _scored_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    rows = read_rows(source, data, labelled, _name_texts, "score")
    sample: list[Row] = []
    if labelled:
        sample, rows = sample_of(rows)
    read_score = _score_reader(sample, SCORES)
    matches = _matches(source, data, labelled)
    is_single_text = not labelled and data.text and not data.text_pair

    def convert(row: Row) -> tuple[list[Any], list[float | None]]:
        if is_single_text or not has_negatives(row.columns) or data.label or row.columns.find(SCORES) is not None:
            return [_texts(row)], [read_score(row) if labelled else None]
        if not labelled:
            return matches.pairs(row), [None]
        query = matches.anchor(row)
        positives = [text for text in matches.positives(row) if text.strip()]
        negatives = matches.negatives(row)
        if not positives and not negatives:
            raise BertjaxError("the query has no passages")
        pairs = [(query, passage) for passage in positives + negatives]
        scores = [1.0] * len(positives) + [0.0] * len(negatives)
        return pairs, list(scores)

    for texts, scores, origin in to_records(source, rows, data, labelled, convert):
        for text, score in zip(texts, scores, strict=True):
            yield Record(text, score, origin)


def _matches_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    """Read one source. If it has both scores and negatives, the negatives count, unless `data.label` is set."""
    sample, rows = sample_of(read_rows(source, data, labelled, _name_match, "positives"))
    read_score = _score_reader(sample, _MATCH_SCORES)
    matches = _matches(source, data, labelled)
    has_both = False
    for row in sample:
        with contextlib.suppress(BertjaxError):  # a bad row is reported when it is read
            if row.columns.find(_MATCH_SCORES, data.label) is not None and matches.negatives(row):
                has_both = True
    is_scored = labelled and bool(data.label or not has_both)
    if is_scored and has_both:
        notice_once(f"{source.name}: the pairs are ranked by their scores, so their negatives are not used")

    def convert(row: Row) -> tuple[Sequence[tuple[str, ...]], float | None]:
        pairs = matches.pairs(row)
        negatives = matches.negatives(row)
        if is_scored and row.columns.find(_MATCH_SCORES, data.label) is not None:
            if negatives and not data.label:
                cause = "the row has both a score and negatives, and the rows before it have only scores"
                raise BertjaxError(f"{cause}; set data.label to the scores' column, or remove that column")
            return pairs, read_score(row)
        if labelled and not all(map(str.strip, pairs[0])):
            raise BertjaxError("one text of the pair is empty, so it matches nothing; fill it in")
        return [(*pair, *negatives) for pair in pairs], None

    records = to_records(source, rows, data, labelled, convert)
    return (record._replace(text=texts) for record in records for texts in record.text)


def _matches(source: Source, data: DataConfig, labelled: bool) -> Matches:
    return Matches(source, labelled, is_spreadsheet=find_layout(source, data) in ("delimited", "xlsx"))


def _score_reader(sample: list[Row], names: Sequence[str]) -> _LabelReader:
    """Return a function that reads a row's score, with the decimal mark that the first rows have."""

    def written(row: Row) -> Any:
        cell = row.label(names, "score")
        if isinstance(cell, list) and len(cell) == 1:  # as annotation tools write it
            return cell[0]
        return cell

    column = []
    for row in sample:
        with contextlib.suppress(BertjaxError):
            column.append(written(row))
    mark = cells.decimal_mark(column)
    return lambda row: cells.number(written(row), mark)
