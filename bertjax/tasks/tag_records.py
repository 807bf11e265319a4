"""Words with a tag each, and texts with labelled ranges."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import TAGS, TEXTS, WORDS, Row
from bertjax.readers.layouts.conll import is_conll, read_conll
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import find_layout, read_rows, to_records

_ENTITY_KEYS = ("start", "start_offset"), ("end", "end_offset"), ("label", "type", "entity_group", "entity", "tag")


class Words(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...] | None = None
    """Each word's characters in `text`, where the input was split into words; else the tokenizer splits it"""


class Entity(NamedTuple):
    """A labelled range of characters."""

    start: int
    end: int
    label: str


def read_tagged(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Input that is split into words has a tuple of tags as its label. Other text has a tuple of entities."""
    for source in find_sources(files):
        yield from to_records(_rows(source, data, labelled), lambda row: _convert(row, labelled))


def _rows(source: Source, data: DataConfig, labelled: bool) -> Iterator[Row]:
    layout = find_layout(source, data)
    if layout in ("text", "delimited") and source.suffix != ".csv" and is_conll(source):
        return read_conll(source, data, labelled)
    if layout == "text" and labelled:
        raise BertjaxError(f"{source.name} is plain text and has no tags; if it has CoNLL columns, name it *.conll")
    return read_rows(source, data, labelled, _name_parts)


def _name_parts(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    if not labelled:
        if not all(isinstance(word, str) for word in item):
            raise BertjaxError("a string or a list of words")
        return {"words": item}
    if len(item) != 2:
        raise BertjaxError("(words, tags) or (text, entities)")
    return {"text" if isinstance(item[0], str) else "words": item[0], "tags": item[1]}


def _convert(row: Row, labelled: bool) -> tuple[Words, tuple[Any, ...] | None]:
    columns = row.columns
    has_ranges = columns.find(("entities", "spans")) is not None and columns.find(TAGS[:3]) is None
    index = columns.need("text", (*TEXTS, *WORDS) if has_ranges else (*WORDS, *TEXTS))
    cell = row.cells[index]
    if isinstance(cell, list | tuple) or columns.canonical[index] in WORDS:
        words = [cells.text(word, "word") for word in _items(cell, "words")]
        return _joined(words), _tags(_items(row.label(TAGS, "tags"), "tags"), len(words)) if labelled else None
    text = row.text(index)
    if not labelled:
        return Words(text), None
    labels = _items(row.label(TAGS[::-1], "entities"), "entities")
    if labels and all(isinstance(label, str | int) for label in labels):  # a tag for each word between spaces
        spans = tuple(word.span() for word in re.finditer(r"\S+", text))
        return Words(text, spans), _tags(labels, len(spans))
    return Words(text), tuple(_entity(entity, text) for entity in labels)


def _items(cell: Any, what: str) -> list[Any]:
    items = cells.nested(cell)
    if not isinstance(items, list | str):
        raise BertjaxError(f"the {what} are {cells.shown(cell)}, not a list")
    return items.split() if isinstance(items, str) else items


def _joined(words: list[str]) -> Words:
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return Words(" ".join(words), tuple((at, at + len(word)) for at, word in zip(starts, words, strict=False)))


def _tags(tags: list[Any], words: int) -> tuple[str, ...]:
    if len(tags) != words:
        raise BertjaxError(f"there are {words} words and {len(tags)} tags; give each word one tag")
    return tuple(map(cells.label, tags))


def _entity(given: Any, text: str) -> Entity:
    parts = given
    if isinstance(given, Mapping):
        parts = [next((given[key] for key in keys if key in given), None) for keys in _ENTITY_KEYS]
    if not isinstance(parts, list | tuple) or len(parts) != 3 or None in parts:
        raise BertjaxError(f"an entity needs a start, an end and a label, not {cells.shown(given)}")
    start, end = (cells.offset(part, "an entity's offset") for part in parts[:2])
    if not 0 <= start < end <= len(text):
        raise BertjaxError(f"the entity from {start} to {end} is empty or outside its text of {len(text)} characters")
    return Entity(start, end, cells.label(parts[2]))
