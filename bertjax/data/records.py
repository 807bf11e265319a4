"""Texts and pairs of texts, with a label, a set of labels or a score."""

import contextlib
import functools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.core.data_config import ClassId, DataConfig, Inputs, Listed
from bertjax.core.task import Record
from bertjax.data.rows import sample_of, to_records
from bertjax.readers import cells
from bertjax.readers.columns import LABELS, MATCHES, NEGATIVE, SCORES, Columns, Row
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import find_layout, read_rows

_MATCH_SCORES = (*SCORES, "is_duplicate")
_MATCHES = (*MATCHES, ("query", "pos"))
_UNUSED_BESIDE_POS = ("pos_scores", "neg_scores", "prompt")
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
    """Each label is a finite float."""
    return read_by_column(files, data, _score_reader) if labelled else read_records(files, data, labelled=False)


def read_matches(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """An anchor, its positive and any hard negatives. The label is a score if there is a column of them."""
    for source in find_sources(files, data.encoding):
        yield from _matches_in(source, data, labelled)


def records_in(source: Source, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    rows = read_rows(source, data, labelled, _name_texts)
    records = to_records(source, rows, data, labelled, lambda row: (_texts(row), _label(row) if labelled else None))
    return noting_lookalikes(records, lambda label: (label,)) if labelled else records


def records_from(texts: Iterable[Any]) -> Iterator[Record]:
    """Records from Python strings, pairs of them and dicts."""
    return read_records([Listed(texts)], DataConfig(), labelled=False)


def is_plain_text(source: Source, data: DataConfig) -> bool:
    return find_layout(source, data) == "text"


def read_by_column(
    files: Inputs, data: DataConfig, reader: Callable[[Source, list[Row]], _LabelReader]
) -> Iterator[Record]:
    """For labels whose reading depends on the rest of their column."""
    for source in find_sources(files, data.encoding):
        sample, rows = sample_of(read_rows(source, data, True, _name_texts))
        label = reader(source, sample)
        yield from to_records(source, rows, data, True, lambda row: (_texts(row), label(row)))  # noqa: B023


def noting_lookalikes(records: Iterable[Record], names_in: Callable[[Any], Iterable[str]]) -> Iterator[Record]:
    """Labels that differ only in how they were typed stay apart, which may not be what was meant."""
    seen, spellings = set(), dict[str, str]()
    for record in records:
        for label in names_in(record.label):
            if label not in seen:
                seen.add(label)
                if (other := spellings.setdefault(_folded(label), label)) != label:
                    notice_once(f"{record.origin}: the labels {label!r} and {other!r} are taken as different classes")
        yield record


def _label(row: Row) -> str:
    cell = row.label(LABELS)
    if not isinstance(cell, list | tuple):
        return class_label(cell)
    if len(cell) != 1:  # annotation tools write one label as a list too
        raise BertjaxError(f"the label is {cells.shown(cell)}; for any number of labels a text, set task=multilabel")
    return class_label(cell[0])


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
    fields = {"anchor": texts[0], "positive": texts[1], "negatives": texts[2:]}
    return fields | {"score": item[-1]} if has_score else fields


def _matches_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    """A score ranks pairs and has no use for negatives. Given both, the negatives count, unless `data.label` is set."""
    sample, rows = sample_of(read_rows(source, data, False, _name_match))
    score, is_scored = _score_reader(source, sample, _MATCH_SCORES), labelled
    for row in sample:
        with contextlib.suppress(BertjaxError):  # the row's own turn will come
            if not data.label and row.columns.find(_MATCH_SCORES) is not None and _negatives(row):
                is_scored = False

    def convert(row: Row) -> tuple[list[tuple[str, ...]], float | None]:
        pairs = _pairs(source, row, labelled)
        if not is_scored or row.columns.find(_MATCH_SCORES, data.label) is None:
            negatives = _negatives(row)
            return [(*pair, *negatives) for pair in pairs], None
        if _negatives(row):
            notice_once(f"{source.name}: the pairs are ranked by their scores, so their negatives are not used")
        return pairs, score(row)

    records = to_records(source, rows, data, labelled, convert)
    return (record._replace(text=texts) for record in records for texts in record.text)


def _pairs(source: Source, row: Row, labelled: bool) -> list[tuple[str, ...]]:
    """One for each positive, but only the first where every row is to get one answer."""
    first, second = _match_columns(row.columns)[0]
    if not _has_lists(row):
        return [(row.text(first), row.text(second))]
    if not (positives := _listed_texts(row.cells[second], "pos")):
        raise BertjaxError("'pos' has no text")
    if labelled and (unused := [name for name in _UNUSED_BESIDE_POS if row.get(name) is not None]):
        notice_once(f"{source.name}: 'query', 'pos' and 'neg' are read, and not {some(unused)}")
    if not labelled and len(positives) > 1:
        notice_once(f"{source.name}: a row gets one answer, which is for the first text of its 'pos'")
    return [(row.text(first), positive) for positive in (positives if labelled else positives[:1])]


def _has_lists(row: Row) -> bool:
    """Whether it is of the `query`, `pos`, `neg` kind. A text that `data.text_pair` names is read as any other."""
    columns, second = row.columns, _match_columns(row.columns)[0][1]
    return columns.canonical[second] == "pos" and (not columns.data.text_pair or isinstance(row.cells[second], list))


def _listed_texts(cell: Any, column: str) -> list[str]:
    items = cells.nested(cell)
    if isinstance(cell, str) and not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        items = cell
    items = [item for item in (items if isinstance(items, list) else [items]) if not cells.is_empty(item)]
    if not all(isinstance(item, str) for item in items):  # some projects publish ids under the same names
        raise BertjaxError(f"{column!r} is {cells.shown(cell)}, not a text or a list of texts")
    return [cells.text(item, column) for item in items]


def _negatives(row: Row) -> list[str]:
    texts = _listed_texts(row.get("neg"), "neg") if _has_lists(row) else []
    for index in _match_columns(row.columns)[1]:
        cell = row.cells[index]
        cell = cells.nested(cell) if row.columns.canonical[index].endswith("s") else cell
        negatives = cell if isinstance(cell, list) else [cell]
        texts += [cells.text(negative, "negative") for negative in negatives if not cells.is_empty(negative)]
    return texts


@functools.lru_cache
def _match_columns(columns: Columns) -> tuple[tuple[int, ...], list[int]]:
    if len(pair := columns.pair(_MATCHES)) < 2:
        raise columns.missing("second text", "call two columns anchor and positive, or set data.text_pair")
    return pair, [index for index in columns.numbered(NEGATIVE) if index not in pair]


def _score_reader(source: Source, sample: list[Row], names: Sequence[str] = SCORES) -> _LabelReader:
    written = []
    for row in sample:
        with contextlib.suppress(BertjaxError):
            written.append(row.label(names))
    mark = cells.decimal_mark(written)
    return lambda row: cells.number(row.label(names, "score"), mark)
