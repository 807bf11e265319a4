"""Texts and labels from users' files."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.errors import BertjaxError, some
from bertjax.core.notices import notice
from bertjax.core.task import Record
from bertjax.data import tables
from bertjax.data.sources import Source, find_sources, is_unicode

_USUAL_PAIRS = (
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("#1_string", "#2_string"),
)
_USUAL_TEXTS = ("text", "sentence", "utterance", "question", "query", "review", "content", "message")
_USUAL_LABELS = ("label", "gold_label", "labels", "category", "class", "intent", "target", "sentiment")


class _Columns(NamedTuple):
    texts: tuple[int, ...]
    label: int | None


def read_records(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Every record of these files in order. Labels are required if `labelled`, and not looked at otherwise."""
    for source in find_sources(files):
        yield from records_in(source, data, labelled=labelled)


def is_plain_text(source: Source, data: DataConfig) -> bool:
    return _layout(source, data) == "text"


def records_in(source: Source, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    layout = _layout(source, data)
    if layout == "text":
        if labelled:
            raise BertjaxError(f"{source.name} has no labels; give a CSV or TSV file with a header, or JSON Lines")
        yield from _text_records(source)
        return
    for row in tables.read_json(source) if layout == "json" else tables.read_delimited(source):
        try:
            columns = _find_columns(row.names, data, labelled)
            first, *second = (_text(row.cells[index], row.names[index]) for index in columns.texts)
            label = None if columns.label is None else _label(row.cells[columns.label])
        except BertjaxError as error:
            raise BertjaxError(f"{row.origin}: {error}") from None
        yield Record((first, second[0]) if second else first, label, row.origin)


def records_from(texts: Iterable[Any]) -> Iterator[Record]:
    """Records from Python strings and pairs of them."""
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise BertjaxError(f"expected a list of texts, not one {type(texts).__name__}; write [text] for a single one")
    for index, item in enumerate(texts):
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        if not all(isinstance(side, str) and is_unicode(side) for side in (item if is_pair else [item])):
            raise BertjaxError(f"texts[{index}] must be a string or a pair of strings, not {item!r:.60}")
        yield Record(tuple(item) if is_pair else item, None, f"texts[{index}]")


def _layout(source: Source, data: DataConfig) -> tables.Layout:
    known = {_canonical(data.text)} if data.text else {*_USUAL_TEXTS, *(first for first, _ in _USUAL_PAIRS)}
    if source.suffix == ".txt":  # prose may well begin "Question, ...", so ask for more
        known = {_canonical(data.label)} if data.label else {"label"}
    return tables.find_layout(source, lambda name: _canonical(name) in known)


def _text_records(source: Source) -> Iterator[Record]:
    blank = 0
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            yield Record(line.removesuffix("\n"), None, f"{source.name}:{number}")
        else:
            blank += 1
    if blank:
        notice(f"{source.name}: skipped {blank} blank lines")


def _canonical(name: str) -> str:
    return "_".join(name.casefold().split())


@functools.lru_cache
def _find_columns(names: tuple[str, ...], data: DataConfig, labelled: bool) -> _Columns:
    canonical = [_canonical(name) for name in names]

    def find(key: str, given: str | None, usual: Sequence[str] = ()) -> int:
        if given is not None and names.count(given) == 1:
            return names.index(given)
        for wanted in usual if given is None else [_canonical(given)]:
            if canonical.count(wanted) > 1:
                raise BertjaxError(f"more than one column is called {wanted!r}")
            if wanted in canonical:
                return canonical.index(wanted)
        missing = f"{key} column" if given is None else f"column {given!r}"
        remedy = f"set data.{key} to its name (a table's first line must be its header)"
        raise BertjaxError(f"no {missing} among {some(names, 12)}; {remedy}")

    text, pair = data.text, data.text_pair
    if text is None and pair is None:
        text, pair = next((both for both in _USUAL_PAIRS if set(both) <= set(canonical)), (None, None))
    texts = (find("text", text, _USUAL_TEXTS), *([] if pair is None else [find("text_pair", pair)]))
    return _Columns(texts, find("label", data.label, _USUAL_LABELS) if labelled else None)


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell))


def _text(cell: Any, column: str) -> str:
    if not (isinstance(cell, str) and is_unicode(cell)) and not _is_number(cell):
        raise BertjaxError(f"{column!r} is {'null' if cell is None else f'{cell!r:.40}'}, not text")
    return str(cell)


def _label(cell: Any) -> str:
    """1, 1.0, "1" and "1.0" are one label: a spreadsheet or a JSON writer picks among them, not the user."""
    name = _text(cell, "label").strip()
    if not name:
        raise BertjaxError("the label is empty")
    if isinstance(cell, bool):
        return name.lower()
    return name.removesuffix(".0") if name.removesuffix(".0").lstrip("-").isdecimal() else name
