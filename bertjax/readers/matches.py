"""Find a row's query, the passages that match it and those that do not."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice_once
from bertjax.readers import cells
from bertjax.readers.columns import ANCHORS, MATCHES, NEGATIVE, POSITIVES, TEXTS, Columns, Row, canonical
from bertjax.readers.sources import Source

TWO_TEXTS = "set data.text and data.text_pair, or call two columns anchor and positive"

_UNUSED_BESIDE_POS = ("pos_scores", "neg_scores", "prompt")


class _Places(NamedTuple):
    """These are the indices of the columns."""

    anchor: int
    positive: int
    negatives: list[int]


class Matches:
    """This reads queries and their passages from the rows of one source."""

    def __init__(self, source: Source, labelled: bool, is_spreadsheet: bool) -> None:
        self._name = source.name
        self._labelled = labelled
        self._is_spreadsheet = is_spreadsheet
        self._notice = functools.cache(notice_once)  # outside a call, notice_once would repeat itself for each row

    def anchor(self, row: Row) -> str:
        """Return the row's query."""
        return row.text(_places(row.columns).anchor)

    def positives(self, row: Row) -> list[str]:
        """Return the passages that match. Without labels that is only the first, so that each row gets one answer."""
        index = _places(row.columns).positive
        name = row.columns.names[index]
        cell = self._cell(row, index)
        if not isinstance(cell, list | Mapping):
            return [cells.text(cell, name)]
        positives = _passages(cell, name)
        if not self._labelled:
            if len(positives) > 1:
                self._notice(f"{self._name}: a row gets one answer, which is for the first text of its {name!r}")
            return positives[:1]
        unused = [repr(key) for key in _UNUSED_BESIDE_POS if key in row.columns.names]
        if unused:
            self._notice(f"{self._name}: the query and its passages are read, and not {', '.join(unused)}")
        return positives

    def pairs(self, row: Row) -> list[tuple[str, str]]:
        """Return the query with each of its positives."""
        positives = self.positives(row)
        if not positives:
            raise BertjaxError(f"{row.columns.names[_places(row.columns).positive]!r} has no text")
        anchor = self.anchor(row)
        return [(anchor, positive) for positive in positives]

    def negatives(self, row: Row) -> list[str]:
        """Return the passages that do not match, from every column of them."""
        texts = []
        for index in _places(row.columns).negatives:
            name = row.columns.names[index]
            cell = self._cell(row, index)
            if isinstance(cell, list | Mapping):
                texts += _passages(cell, name)
            elif not cells.is_empty(cell):
                texts.append(cells.text(cell, name))
        return texts

    def _cell(self, row: Row, index: int) -> Any:
        """Return a cell. Text that looks like a list of passages is one, under a plural name or in a spreadsheet."""
        cell = row.cells[index]
        if not isinstance(cell, str):
            return cells.nested(cell)
        name = row.columns.canonical[index]
        is_plural = name.endswith("s") or name == "neg"
        if is_plural or (self._is_spreadsheet and (name in POSITIVES or NEGATIVE.fullmatch(name))):
            items = cells.nested(cell)
            if isinstance(items, list) and all(isinstance(item, str | dict) for item in items):
                return items
            if self._is_spreadsheet and isinstance(items, dict) and "text" in items:
                return items
        return cell


@functools.lru_cache
def has_negatives(columns: Columns) -> bool:
    """Say whether the table has columns of both positives and negatives."""
    has_positives = columns.data.text_pair or not set(POSITIVES).isdisjoint(columns.canonical)
    return bool(has_positives and columns.numbered(NEGATIVE))


@functools.lru_cache
def _places(columns: Columns) -> _Places:
    """Find the columns that the user named, or else a usual pair, or else a usual name for each."""
    data = columns.data
    anchor = columns.find((), data.text)
    positive = columns.find((), data.text_pair)
    if anchor is None and positive is None:
        for names in MATCHES:
            if all(canonical(name) in columns.canonical for name in names):
                anchor, positive = (columns.find((name,)) for name in names)
                break
    if anchor is None:
        first_names = [first for first, _ in MATCHES]
        anchor = _find_other(columns, (*TEXTS, *ANCHORS, *first_names), positive)
    if positive is None:
        second_names = [second for _, second in MATCHES] if data.text else []
        positive = _find_other(columns, (*POSITIVES, *second_names), anchor)
    if anchor is None:
        raise columns.missing("text column", TWO_TEXTS)
    if positive is None:
        raise columns.missing("second text", TWO_TEXTS)
    negatives = [index for index in columns.numbered(NEGATIVE) if index not in (anchor, positive)]
    return _Places(anchor, positive, negatives)


def _find_other(columns: Columns, usual: tuple[str, ...], taken: int | None) -> int | None:
    """Return the first column that has a usual name and is not `taken`."""
    for name in usual:
        index = columns.find((name,))
        if index is not None and index != taken:
            return index
    return None


def _passages(cell: list[Any] | Mapping[str, Any], column: str) -> list[str]:
    """Return a cell's passages. Each is a text, or an object whose `title` goes before its `text`, as in a corpus."""
    items = cell if isinstance(cell, list) else _as_objects(cell)
    passages = []
    for item in items:
        if isinstance(item, Mapping) and "text" in item:
            title = ""
            if not cells.is_empty(item.get("title")):
                title = cells.text(item["title"], f"{column}.title")
            text = cells.text(item["text"], f"{column}.text")
            item = " ".join(filter(None, (title, text)))
        if isinstance(item, str):
            passages.append(cells.text(item, column))
        elif item is not None:  # some projects publish ids under the same names
            raise BertjaxError(f"{column!r} is {cells.shown(cell)}, not a text or a list of texts")
    return [passage for passage in passages if passage.strip()]


def _as_objects(cell: Mapping[str, Any]) -> list[Any]:
    """Return the passages of an object. `datasets` turns a list of objects into one object of lists."""
    texts = cells.nested(cell.get("text"))
    if not isinstance(texts, list):
        return [cell]
    titles = cells.nested(cell.get("title"))
    if not isinstance(titles, list) or len(titles) != len(texts):
        titles = [""] * len(texts)
    return [{"title": title, "text": text} for title, text in zip(titles, texts, strict=True)]
