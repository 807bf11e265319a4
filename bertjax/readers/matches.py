"""A query with the passages that match it, and those that do not."""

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
    anchor: int
    positive: int
    negatives: list[int]


class Matches:
    """Reads them from the rows of one source."""

    def __init__(self, source: Source, labelled: bool, is_spreadsheet: bool) -> None:
        self._name = source.name
        self._labelled = labelled
        self._is_spreadsheet = is_spreadsheet
        self._notice = functools.cache(notice_once)  # which would speak for each row, outside a call

    def anchor(self, row: Row) -> str:
        return row.text(_places(row.columns).anchor)

    def positives(self, row: Row) -> list[str]:
        """Only the first, where every row is to get one answer."""
        index = _places(row.columns).positive
        name = row.columns.names[index]
        cell = self._cell(row, index)
        if not isinstance(cell, list | Mapping):
            return [cells.text(cell, name)]
        positives = _passages(cell, name)
        if self._labelled and (unused := [key for key in _UNUSED_BESIDE_POS if key in row.columns.names]):
            self._notice(f"{self._name}: the query and its passages are read, and not {', '.join(map(repr, unused))}")
        if not self._labelled and len(positives) > 1:
            self._notice(f"{self._name}: a row gets one answer, which is for the first text of its {name!r}")
        return positives if self._labelled else positives[:1]

    def pairs(self, row: Row) -> list[tuple[str, str]]:
        if not (positives := self.positives(row)):
            raise BertjaxError(f"{row.columns.names[_places(row.columns).positive]!r} has no text")
        anchor = self.anchor(row)
        return [(anchor, positive) for positive in positives]

    def negatives(self, row: Row) -> list[str]:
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
        """A text that looks like a list of passages is one, under a plural's name or where cells can only be text."""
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
    """Whether it has columns of both kinds of passage."""
    has_positives = columns.data.text_pair or not set(POSITIVES).isdisjoint(columns.canonical)
    return bool(has_positives and columns.numbered(NEGATIVE))


@functools.lru_cache
def _places(columns: Columns) -> _Places:
    data = columns.data
    anchor = columns.find((), data.text)
    positive = columns.find((), data.text_pair)
    if anchor is None and positive is None:
        for names in MATCHES:
            if all(canonical(name) in columns.canonical for name in names):
                anchor, positive = (columns.find((name,)) for name in names)
                break
    if anchor is None:
        anchor = _other(columns, (*TEXTS, *ANCHORS, *(first for first, _ in MATCHES)), positive)
    if positive is None:
        positive = _other(columns, (*POSITIVES, *(second for _, second in MATCHES if data.text)), anchor)
    if anchor is None or positive is None:
        raise columns.missing("text column" if anchor is None else "second text", TWO_TEXTS)
    return _Places(anchor, positive, [index for index in columns.numbered(NEGATIVE) if index not in (anchor, positive)])


def _other(columns: Columns, usual: tuple[str, ...], taken: int | None) -> int | None:
    return next((index for name in usual if (index := columns.find((name,))) not in (None, taken)), None)


def _passages(cell: list[Any] | Mapping[str, Any], column: str) -> list[str]:
    """A passage is a text, or an object with a `text`. Its `title` goes before it, as in a corpus."""
    items = cell if isinstance(cell, list) else [cell]
    if isinstance(cell, Mapping) and isinstance(texts := cells.nested(cell.get("text")), list):
        titles = cells.nested(cell.get("title"))  # `datasets` turns a list of objects into an object of lists
        titles = titles if isinstance(titles, list) and len(titles) == len(texts) else [""] * len(texts)
        items = [{"title": title, "text": text} for title, text in zip(titles, texts, strict=True)]
    passages = []
    for item in items:
        if isinstance(item, Mapping) and "text" in item:
            title = "" if cells.is_empty(item.get("title")) else cells.text(item["title"], f"{column}.title")
            item = " ".join(filter(None, (title, cells.text(item["text"], f"{column}.text"))))
        if isinstance(item, str):
            passages.append(cells.text(item, column))
        elif item is not None:  # some projects publish ids under the same names
            raise BertjaxError(f"{column!r} is {cells.shown(cell)}, not a text or a list of texts")
    return [passage for passage in passages if passage.strip()]
