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
from bertjax.readers import cells
from bertjax.readers.columns import EMPTY, REPEATED, SENTENCE_IDS, TAGS, TEXTS, WORDS, MissingColumn, Row, columns_of
from bertjax.readers.layouts.conll import is_conll, read_conll
from bertjax.readers.mentions import Range, in_characters
from bertjax.readers.records import class_label
from bertjax.readers.rows import sample_of, to_records
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import find_layout, read_rows

_WORD, _TAG = (*WORDS, "word", "token"), (*TAGS[:4], "tag", "ner", "ner_tag")
_TYPE_KEYS = "label", "type", "entity_group", "entity", "tag", "labels"
_ENTITY_KEYS = ("start", "start_offset"), ("end", "end_offset"), _TYPE_KEYS
_UNKNOWN = ("-", "-100")  # spaCy's mark for a word that nobody has tagged, and Transformers'
_OF_ENTITIES = re.compile(r"O|[BIESLUM][-_].+|\d+")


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
        yield from to_records(
            source, _rows(source, data, labelled), data, labelled, lambda row: _convert(row, labelled)
        )


def _rows(source: Source, data: DataConfig, labelled: bool) -> Iterator[Row]:
    if source.suffix == ".spacy":
        remedy = "write each of its docs as a line of JSON, with json.dumps(doc.to_json())"
        raise BertjaxError(f"{source.name} is a DocBin, which only spaCy reads; {remedy}")
    layout = find_layout(source, data)
    if layout in ("text", "delimited") and source.suffix != ".csv" and is_conll(source):
        return read_conll(source, data, labelled)
    if layout == "text" and labelled:
        raise MissingColumn(f"{source.name} is plain text and has no tags; if it has CoNLL columns, name it *.conll")
    sample, rows = sample_of(read_rows(source, data, labelled, _name_parts, "entities"))
    if len(sample) < 2 or not _has_a_word_a_row(sample):
        return rows
    ids = {str(key) for row in sample if not cells.is_empty(key := row.get(*SENTENCE_IDS))}
    if 0 < len(ids) < len(sample):
        return _sentences((row for row in rows if row.problem not in (EMPTY, REPEATED)), labelled)
    if labelled and any(str(row.get(*_TAG)).startswith("I-") for row in sample):
        raise BertjaxError(f"{source.name} has a word a row; add a column sentence_id, which says where sentences end")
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
    if labels and all(isinstance(label, str | int | None) for label in labels):  # a tag for each word between spaces
        spans = tuple(word.span() for word in re.finditer(r"\S+", text))
        return Words(text, spans), _tags(labels, len(spans))
    return Words(text), _entities(labels, text)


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
    names = tuple("-" if tag is None else class_label(tag) for tag in tags)
    known = [name for name in names if name not in _UNKNOWN]
    # Among parts of speech, a hyphen is the tag of a hyphen.
    if len(known) < len(names) and (None in tags or all(map(_OF_ENTITIES.fullmatch, known))):
        place = next(at for at, name in enumerate(names) if name in _UNKNOWN)
        cause = f"word {place + 1} has the tag {cells.shown(tags[place])}, which means that its tag is unknown"
        raise BertjaxError(f"{cause}; tag it, with O if it is in no entity")
    return names


def _entities(given: list[Any], text: str) -> tuple[Entity, ...]:
    stated = [_stated(entity) for entity in given]
    ranges = in_characters([one for one, _ in stated], text)
    for start, end, _ in ranges:
        if not 0 <= start < end <= len(text):
            where = f"from {start} to {end}"
            raise BertjaxError(f"the entity {where} is empty or outside its text of {len(text)} characters")
    return tuple(Entity(one.start, one.end, label) for one, (_, label) in zip(ranges, stated, strict=True))


def _stated(given: Any) -> tuple[Range, str]:
    parts = given
    mention = None
    if isinstance(given, Mapping):
        parts = [next((given[key] for key in keys if key in given), None) for keys in _ENTITY_KEYS]
        mention = next((given[key] for key in ("text", "mention") if isinstance(given.get(key), str)), None)
    if not isinstance(parts, list | tuple) or len(parts) != 3 or None in parts:
        raise BertjaxError(f"an entity needs a start, an end and a label, not {cells.shown(given)}")
    start, end = (cells.offset(part, "an entity's offset") for part in parts[:2])
    names = parts[2] if isinstance(parts[2], list) else [parts[2]]
    if len(names) != 1:
        raise BertjaxError(f"the entity from {start} to {end} has the labels {cells.shown(names)}; give it one")
    label = cells.label(names[0])
    if label == "-" or label.startswith("!"):  # spaCy's !PER says only that it is no PER
        raise BertjaxError(f"the entity from {start} to {end} has the label {label!r}, so its type is unknown")
    return Range(start, end, mention or None), label
