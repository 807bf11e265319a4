"""Words with a tag each, and texts with labelled ranges."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Record
from bertjax.data.records import class_label, noting_lookalikes
from bertjax.data.rows import sample_of, to_records
from bertjax.readers import cells
from bertjax.readers.columns import EMPTY, REPEATED, SENTENCE_IDS, TAGS, TEXTS, WORDS, MissingColumn, Row, columns_of
from bertjax.readers.layouts.conll import is_conll, read_conll
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import find_layout, read_rows
from bertjax.tasks.tag_exports import plain_records

_WORD, _TAG = (*WORDS, "word", "token"), (*TAGS[:4], "tag", "ner", "ner_tag")
_TYPE_KEYS = "label", "type", "entity_group", "entity", "tag", "labels"
_ENTITY_KEYS = ("start", "start_offset"), ("end", "end_offset"), _TYPE_KEYS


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
    for source in find_sources(files, data.encoding):
        records = to_records(source, _rows(source, data, labelled), data, labelled, lambda row: _convert(row, labelled))
        yield from noting_lookalikes(records, _names) if labelled else records


def _names(labels: Iterable[str | Entity]) -> Iterator[str]:
    """Types are compared, as B-PER and I-per never make one entity."""
    return (label.label if isinstance(label, Entity) else re.sub("^[BIESLMU][-_]", "B-", label) for label in labels)


def _rows(source: Source, data: DataConfig, labelled: bool) -> Iterator[Row]:
    if source.suffix == ".spacy":
        remedy = "write each of its docs as a line of JSON, with json.dumps(doc.to_json())"
        raise BertjaxError(f"{source.name} is a DocBin, which only spaCy reads; {remedy}")
    layout = find_layout(source, data)
    if layout in ("text", "delimited") and source.suffix != ".csv" and is_conll(source):
        return read_conll(source, data, labelled)
    if layout == "text" and labelled:
        raise MissingColumn(f"{source.name} is plain text and has no tags; if it has CoNLL columns, name it *.conll")
    sample, rows = sample_of(read_rows(source, data, labelled, _name_parts, lambda x: plain_records(x, labelled)))
    if len(sample) < 2 or not _has_a_word_a_row(sample):
        return rows
    ids = {str(key) for row in sample if not cells.is_empty(key := row.get(*SENTENCE_IDS))}
    if 0 < len(ids) < len(sample):
        return _sentences((row for row in rows if row.problem not in (EMPTY, REPEATED)), labelled)
    if not data.text:
        notice_once(f"{source.name}: each row has one word, and is a sentence; a sentence_id column would join them")
    return rows


def _has_a_word_a_row(sample: list[Row]) -> bool:
    with contextlib.suppress(BertjaxError):
        words = [row.cells[row.columns.need("text", _WORD)] for row in sample]
        are_single = [not isinstance(cells.nested(word), list) and len(str(word).split()) < 2 for word in words]
        return 10 * sum(are_single) >= 9 * len(words)
    return False


def _sentences(rows: Iterable[Row], labelled: bool) -> Iterator[Row]:
    """Consecutive rows with one sentence id, which may be written only in the first. A bad row spoils its sentence."""
    key = None

    def sentence_of(row: Row) -> Any:
        nonlocal key
        with contextlib.suppress(IndexError):  # a bad row may be too short
            key = key if cells.is_empty(own := row.get(*SENTENCE_IDS)) else own
        return key

    for _, group in itertools.groupby(rows, sentence_of):
        words, tags, bad = [], [], None
        for row in (own := list(group)):
            try:
                if row.problem:
                    raise BertjaxError(row.problem)
                words.append(row.cells[row.columns.need("text", _WORD)])
                tags.append(row.label(_TAG, "tags") if labelled else None)
            except BertjaxError as error:
                bad = bad or Row(row.origin, problem=str(error))
        yield bad or Row(own[0].origin, columns_of(("words", "tags"), DataConfig()), (words, tags))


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
    given = cells.nested(row.label(TAGS[::-1], "entities"))
    if isinstance(given, dict) and isinstance(given.get("entities"), list | tuple):  # spaCy's, in Python
        given = list(given["entities"])
    labels = _by_mention(given, text) if isinstance(given, dict) else _items(given, "entities")
    if labels and all(isinstance(label, str | int) for label in labels):  # a tag for each word between spaces
        spans = tuple(word.span() for word in re.finditer(r"\S+", text))
        return Words(text, spans), _tags(labels, len(spans))
    return Words(text), tuple(_entity(entity, text) for entity in labels)


def _by_mention(types: dict[str, Any], text: str) -> list[Any]:
    """CLUENER's `{type: {mention: [[first, last]]}}`. The mention says whether `last` is part of it."""
    try:
        found = [(at, one, kind) for kind, own in types.items() for one, places in own.items() for at, _ in places]
        if all(text.startswith(mention, start) for start, mention, _ in found):
            return sorted((start, start + len(mention), kind) for start, mention, kind in found)
    except (AttributeError, TypeError, ValueError):
        pass
    raise BertjaxError(f"the entities {cells.shown(types)} do not fit the text; give a list of [start, end, label]")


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
    return tuple(map(class_label, tags))


def _entity(given: Any, text: str) -> Entity:
    parts = given
    if isinstance(given, Mapping):
        parts = [next((given[key] for key in keys if key in given), None) for keys in _ENTITY_KEYS]
    if not isinstance(parts, list | tuple) or len(parts) != 3 or None in parts:
        raise BertjaxError(f"an entity needs a start, an end and a label, not {cells.shown(given)}")
    start, end = (cells.offset(part, "an entity's offset") for part in parts[:2])
    if isinstance(given, Mapping) and isinstance(given.get("text"), str):
        start, end = _in_characters(start, end, text, given["text"])
    names = parts[2] if isinstance(parts[2], list) else [parts[2]]
    if len(names) != 1:
        raise BertjaxError(f"the entity from {start} to {end} has the labels {cells.shown(names)}; give it one")
    if not 0 <= start < end <= len(text):
        raise BertjaxError(f"the entity from {start} to {end} is empty or outside its text of {len(text)} characters")
    return Entity(start, end, cells.label(names[0]))


def _in_characters(start: int, end: int, text: str, mention: str) -> tuple[int, int]:
    """A tool in a browser may count an emoji as two, which shows in the mention that it wrote beside the offsets."""
    if text[start:end] == mention:
        return start, end
    first = len(text.encode("utf-16-le")[: 2 * start].decode("utf-16-le", "ignore"))
    return (first, first + len(mention)) if first != start and text.startswith(mention, first) else (start, end)
