"""The cells of CSV and TSV files, in one pass."""

import importlib.util
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import is_column_name
from bertjax.readers.decoding import RECORD_LIMIT, too_long
from bertjax.readers.sources import Source

T = TypeVar("T")
RawRow = tuple[int, list[str]]
"""The number of the line that a row starts on, and its cells"""

TITLE_LINES = 10
DELIMITERS = "\t;,|"
_AHEAD = 4_000_000
_DOUBLED = re.compile(r'(^|\t)"[^"\t]*(""[^"\t]*)+"[\t\r\n]')

# `csv`'s limit on a cell's length holds for the whole process. A second instance of its parser has a limit of its own.
_SPEC: Any = importlib.util.find_spec("_csv")
csv: Any = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(csv)
csv.field_size_limit(RECORD_LIMIT)


def look_ahead(items: Iterator[T], size: Callable[[T], int]) -> list[T]:
    """The next few million characters' worth."""
    taken, total = [], 0
    for item in items:
        taken.append(item)
        if (total := total + size(item)) > _AHEAD:
            break
    return taken


def usual_width(rows: Iterable[Sequence[str]]) -> int:
    widths = Counter(len(row) for row in rows if any(map(str.strip, row)))
    return max(widths, key=widths.__getitem__, default=0)


def preview(source: Source, delimiter: str) -> list[list[str]]:
    """The first rows, split leniently."""
    lines = source.head.split("\n")[:-1][:200] or [source.head]
    if delimiter == "\t":
        return [[cell.strip('"') for cell in line.split("\t")] for line in lines]
    return list(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True))


def possible_headers(source: Source, delimiter: str) -> list[list[str]]:
    """The first rows that are not blank. One is emptied if its delimiters are only the commas of a sentence."""
    rows = [row for row in preview(source, delimiter) if any(map(str.strip, row))]
    if delimiter != "\t" and usual_width(preview(source, "\t")) > 1:
        rows = [[] if "\t" in "".join(row) else row for row in rows]
    return [
        [] if len(row) > 1 and (usual_width(rows[place + 1 :] or rows[:place]) == 1 or _is_list(row)) else row
        for place, row in enumerate(rows[:TITLE_LINES])
    ]


def _is_list(row: list[str]) -> bool:
    """As in "call, text, or write"."""
    return row[-1].lstrip().startswith(("or ", "and "))


def find_delimiter(source: Source, data: DataConfig) -> str:
    """The one that brings out a header, or else the one that splits the rows evenly."""

    def merit(delimiter: str) -> tuple[int, bool, float]:
        rows = [row for row in preview(source, delimiter) if any(map(str.strip, row))]
        names = [sum(is_column_name(cell, data) for cell in row) for row in possible_headers(source, delimiter)]
        width = usual_width(rows)
        most = max(names, default=0)
        if names[:1] == [most] == [1] and len(rows[0]) == 1:  # a header of one name
            return 1, False, 0
        evenness = sum(len(row) >= width if delimiter == "\t" else len(row) == width for row in rows) / (len(rows) or 1)
        return (most if most > 1 or names[:1] == [1] else 0), width > 1, evenness * (width > 1)

    default = "," if source.suffix == ".csv" else "\t"
    best = max(DELIMITERS, key=merit)
    return best if merit(best)[1] or merit(best) > merit(default) else default


def split(source: Source, delimiter: str) -> Iterator[RawRow]:
    if delimiter == "\t" and source.suffix != ".csv":
        return _split_tabs(source)
    first_line = source.head.lstrip().partition("\n")[0]
    is_spaced = 0 < first_line.count(delimiter) == first_line.count(f"{delimiter} ")  # as in `text, label`
    return _split_quoted(source.lines(keep_ends=True), source.name, delimiter, 1, is_spaced)


def _split_quoted(lines: Iterable[str], name: str, delimiter: str, first: int, is_spaced: bool) -> Iterator[RawRow]:
    start, size = first, 0

    def limited() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > RECORD_LIMIT + 2:
                raise too_long(f"{name}:{start}", "close its quote, or split it")
            yield line

    reader = csv.reader(limited(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    try:
        for cells in reader:
            yield start, cells
            start, size = first + reader.line_num, 0
    except csv.Error as error:
        raise BertjaxError(
            f"{name}:{start}: a quote is not closed where it should be ({error}); "
            "put the whole cell in quotes and double those inside it"
        ) from None


def _split_tabs(source: Source) -> Iterator[RawRow]:
    """Some TSV files quote cells and others, like GLUE's, hold stray quotes. Up to the first quote they are alike."""
    lines, previous = source.lines(keep_ends=True), ""
    for number, line in enumerate(lines, 1):
        if line.startswith('"') or '\t"' in line:
            ahead = [line, *look_ahead(lines, len)]
            rest = itertools.chain(ahead, lines)
            if _uses_quotes([previous, *ahead]):
                rows = _split_quoted(rest, source.name, "\t", number, is_spaced=False)
                yield from _never_joined(rows, source.name, number + len(ahead))
            else:
                if sum(bool(_DOUBLED.search(line)) for line in ahead) > 2:
                    notice_once(f"{source.name} has both quoted cells and stray quotes; all are kept as text")
                yield from enumerate(map(_at_tabs, rest), number)
            return
        previous = line if line.strip() else previous
        yield number, _at_tabs(line)


def _never_joined(rows: Iterator[RawRow], name: str, unseen: int) -> Iterator[RawRow]:
    """Past the lines that settled the quoting, two stray quotes could still make one row of several."""
    for number, cells in rows:
        lines = "\t".join(cells).split("\n") if number >= unseen and len(cells) > 1 else []
        if len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
            raise BertjaxError(f"{name}:{number}: a stray quote joins this row to the next; remove it")
        yield number, cells


def _at_tabs(line: str) -> list[str]:
    return cells.split("\t") if (cells := line.rstrip("\r\n")) else []


def _uses_quotes(lines: list[str]) -> bool:
    """Whether the quotes are well formed, and join lines only where those would not be whole rows."""
    reader, quoted, parsed = csv.reader(lines, delimiter="\t", strict=True), [], 0
    try:
        for row in reader:
            quoted.append(row)
            parsed = reader.line_num
    except csv.Error:
        is_cut_by_us = reader.line_num == len(lines) and sum(map(len, lines)) > _AHEAD and parsed > 1
        if not is_cut_by_us:
            return False
    plain = [_at_tabs(line) for line in lines[:parsed]]
    return _misfits(quoted) + (len(quoted) < len(plain)) <= _misfits(plain)


def _misfits(rows: list[list[str]]) -> int:
    width = usual_width(rows)
    return sum(len(row) != width for row in rows if any(map(str.strip, row)))
