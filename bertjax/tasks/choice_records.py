"""A context with options, of which one is right."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import CORRECT, OPTION, OPTIONS, PROMPTS, TEXTS, Columns, Row
from bertjax.readers.sources import find_sources
from bertjax.readers.tables import read_rows, to_records

_LETTER = re.compile("([a-h])")


class Choices(NamedTuple):
    context: str
    options: tuple[str, ...]


def read_choices(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is the index of the right option."""

    def convert(row: Row) -> tuple[Choices, int | None]:
        options = _options(row)
        context = " ".join(filter(None, map(row.text, _context_columns(row.columns))))
        return Choices(context, options), _index(row.label(CORRECT), options) if labelled else None

    for source in find_sources(files):
        yield from to_records(read_rows(source, data, labelled, _name_parts), convert)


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


def _options(row: Row) -> tuple[str, ...]:
    if (index := row.columns.find(OPTIONS)) is None:
        options = [row.cells[index] for index in _option_columns(row.columns)]
        while options and cells.is_empty(options[-1]):
            options.pop()
    else:
        listed = cells.nested(row.cells[index])
        options = cells.nested(listed.get("text")) if isinstance(listed, dict) else listed
        if not isinstance(options, list):
            raise BertjaxError(f"the options are {cells.shown(listed)}, not a list of texts")
    if len(options) < 2:
        raise BertjaxError(f"a choice needs two options or more, and this has {len(options)}")
    return tuple(cells.text(option, "option") for option in options)


def _index(cell: Any, options: tuple[str, ...]) -> int:
    label = cells.label(cell)
    places = range(len(options))
    letter = re.fullmatch(r"\(?([a-z])[.)]?", label.lower())
    place = ord(letter[1]) - ord("a") if letter else cells.whole_number(label)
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
        raise BertjaxError(f"the label {label!r} is not an index from 0 to {places[-1]}, or an option's letter or text")
    return meanings.pop()
