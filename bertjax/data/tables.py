"""Rows of named cells from CSV, TSV, JSON and JSON Lines. No row is ever skipped unless it is empty."""

import csv
import json
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from bertjax.core.errors import BertjaxError
from bertjax.data.sources import Source

Layout = Literal["delimited", "json", "text"]
_DELIMITERS = "\t,;|"
_LAYOUTS: dict[str, Layout] = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
}

csv.field_size_limit(max(csv.field_size_limit(), 2**27))  # the default of 128 kB is less than a long document


class Row(NamedTuple):
    origin: str
    names: tuple[str, ...]
    cells: list[Any]


def find_layout(source: Source, is_column: Callable[[str], bool]) -> Layout:
    """By the file's ending, or else by its first line."""
    if source.suffix in _LAYOUTS:
        return _LAYOUTS[source.suffix]
    first = _first_line(source)
    if first.startswith(('{"', '[{"', "{ ")) or first in ("[", "{"):
        return "json"
    names = _split_header(first, _delimiter(first))
    return "delimited" if len(names) > 1 and any(map(is_column, names)) else "text"


def read_delimited(source: Source) -> Iterator[Row]:
    delimiter = _delimiter(_first_line(source), default="\t" if source.suffix == ".tsv" else ",")
    return _rows(source, delimiter, quoted=delimiter != "\t" or _uses_quotes(source))


def read_json(source: Source) -> Iterator[Row]:
    """An array of objects, or one object a line. A bare string stands for `{"text": ...}`."""
    if _first_line(source).startswith("["):
        array = _parse_json("".join(source.lines()), source, 1)
        items = ((f"{source.name}, record {number}", item) for number, item in enumerate(array, 1))
    else:
        numbered = ((number, line) for number, line in enumerate(source.lines(), 1) if line.strip())
        items = ((f"{source.name}:{number}", _parse_json(line.rstrip(), source, number)) for number, line in numbered)
    for origin, item in items:
        fields = {"text": item} if isinstance(item, str) else item
        if not isinstance(fields, dict):
            raise BertjaxError(f"{origin}: a record must be a JSON object, not {type(item).__name__}")
        yield Row(origin, tuple(fields), list(fields.values()))


def _parse_json(text: str, source: Source, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BertjaxError(f"{source.name}:{line + error.lineno - 1}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise BertjaxError(f"{source.name}:{line}: not valid JSON: {error}") from None


def _first_line(source: Source) -> str:
    return next((line.strip(" \n") for line in source.lines() if line.strip()), "")


def _split_header(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _delimiter(header: str, default: str = "\t") -> str:
    return max(default + _DELIMITERS, key=lambda delimiter: len(_split_header(header, delimiter)))


def _uses_quotes(source: Source) -> bool:
    """Some TSV files quote their cells and others, like GLUE's, hold stray quotes that would swallow rows."""

    def count(quoted: bool) -> int | None:
        try:
            return sum(1 for _ in _rows(source, "\t", quoted))
        except BertjaxError:
            return None

    with_quotes = count(quoted=True)
    return with_quotes is not None and count(quoted=False) in (None, with_quotes)


def _rows(source: Source, delimiter: str, quoted: bool) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    is_spaced = f"{delimiter} " in _first_line(source)  # as in `text, label`
    reader = csv.reader(source.lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_spaced)
    names: tuple[str, ...] = ()
    line = 1
    try:
        for cells in reader:
            origin, line = f"{source.name}:{line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells) and not (len(names) == 1 and cells):
                continue
            if not names:
                names = tuple(cells)
            elif len(cells) == len(names):
                yield Row(origin, names, cells)
            else:
                raise BertjaxError(
                    f"{origin}: the row has {len(cells)} cells and the header has {len(names)}; the first line must "
                    f"name the columns, and a cell that holds {delimiter!r} must be quoted"
                )
    except csv.Error as error:
        raise BertjaxError(f"{source.name}:{line}: a quote is not closed where it should be ({error})") from None
