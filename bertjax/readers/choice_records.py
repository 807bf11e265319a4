"""A context with options, of which one is right."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import CORRECT, OPTION, OPTIONS, PROMPTS, TEXTS, Columns, Row, row_of
from bertjax.readers.rows import sample_of, to_records
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import read_rows

_LETTER = re.compile("([a-h])")


class Choices(NamedTuple):
    context: str
    options: tuple[str, ...]


def read_choices(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is the index of the right option."""
    for source in find_sources(files, data.encoding):
        yield from _choices_in(source, data, labelled)


def _choices_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    sample, rows = sample_of(map(_flat, read_rows(source, data, labelled, _name_parts)))
    first = int(labelled and _counts_from_one(sample))
    if first:
        notice_once(f"{source.name}: the labels run from 1 to the number of options, so 1 is taken for the first")

    def convert(row: Row) -> tuple[Choices, int | None]:
        options, keys = _options(row)
        context = " ".join(filter(None, map(row.text, _context_columns(row.columns))))
        return Choices(context, options), _index(row.label(CORRECT), options, keys, first) if labelled else None

    return to_records(source, rows, data, labelled, convert)


def _flat(row: Row) -> Row:
    """ARC and CommonsenseQA put a `stem` and the `choices` inside the `question`."""
    fields = dict(row.fields)
    if not isinstance(inner := fields.get("question"), dict):
        return row
    fields |= inner | {"question": inner.get("stem")}
    return row_of(row.origin, fields, row.columns.data)


def _counts_from_one(sample: list[Row]) -> bool:
    """As WinoGrande does: no label is 0, and both 1 and the number of options occur."""
    found = set()
    for row in sample:
        with contextlib.suppress(BertjaxError):  # the row's own turn will come
            options, keys = _options(row)
            number = None if keys else cells.whole_number(label := row.label(CORRECT))
            if number is not None and label not in options:
                found.add("last" if number == len(options) else number)
    return 0 not in found and found >= {1, "last"}


def _name_parts(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    if len(item) != 2 + labelled:
        raise BertjaxError("(context, options, label)" if labelled else "(context, options)")
    return dict(zip(("context", "options", "label"), item, strict=False))


@functools.lru_cache
def _context_columns(columns: Columns) -> Sequence[int]:
    if columns.data.text or columns.data.text_pair:
        return columns.texts
    found = [index for name in PROMPTS if (index := columns.find((name,))) is not None]
    return found or [columns.need("text", ("startphrase", "ctx", "prompt", *TEXTS), "context")]


@functools.lru_cache
def _option_columns(columns: Columns) -> list[int]:
    if found := columns.numbered(OPTION) or columns.numbered(_LETTER):
        return found
    raise columns.missing("options", "give a list called choices, or columns called choice1, choice2 and so on")


def _options(row: Row) -> tuple[tuple[str, ...], list[str]]:
    """Their texts, and what the row calls them, if it does."""
    keys: Any = None
    if (index := row.columns.find(OPTIONS)) is None:
        options = [row.cells[index] for index in _option_columns(row.columns)]
        while options and cells.is_empty(options[-1]):
            options.pop()
    else:
        options = listed = cells.nested(row.cells[index])
        if isinstance(listed, dict) and "text" in listed:
            options, keys = cells.nested(listed["text"]), cells.nested(listed.get("label"))
        elif isinstance(listed, dict):
            options, keys = list(listed.values()), list(listed)
        elif isinstance(listed, list) and all(isinstance(option, dict) for option in listed):
            options, keys = ([option.get(key) for option in listed] for key in ("text", "label"))
        if not isinstance(options, list):
            raise BertjaxError(f"the options are {cells.shown(listed)}, not a list of texts")
    if len(options) < 2:
        raise BertjaxError(f"a choice needs two options or more, and this has {len(options)}")
    has_keys = isinstance(keys, list) and len(keys) == len(options) and not any(map(cells.is_empty, keys))
    return tuple(cells.text(option, "option") for option in options), list(map(cells.label, keys)) if has_keys else []


def _index(cell: Any, options: tuple[str, ...], keys: list[str], first: int) -> int:
    label = cells.label(cell)
    if keys.count(label) == 1:
        return keys.index(label)
    if label.isdecimal() and any(map(str.isdecimal, keys)) and label not in options:
        raise BertjaxError(f"the label {label!r} is not among the options' labels, {some(keys, 8)}")
    places = range(len(options))
    letter = re.fullmatch(r"\(?([a-z])[.)]?", label.lower())
    number = cells.whole_number(label)
    place = ord(letter[1]) - ord("a") if letter else None if number is None else number - first
    meanings = {at for at in places if at == place}
    if isinstance(cell, str):
        named = [at for at in places if options[at].strip() == cell.strip()]
        meanings |= set() if meanings.intersection(named) else set(named[:1])
    if len(meanings) > 1:
        raise BertjaxError(
            f"the label {label!r} is the text of one option and the place of another; "
            f"give {'indices from 0' if letter else 'letters'} as labels"
        )
    if not meanings:
        indices = f"an index from {first} to {places[-1] + first}"
        raise BertjaxError(f"the label {label!r} is not {indices}, or an option's letter or text")
    return meanings.pop()
