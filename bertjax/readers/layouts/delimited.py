"""Split CSV and TSV files into cells, in one pass."""

import importlib.util
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import is_column_name
from bertjax.readers.decoding import RECORD_LIMIT, too_long
from bertjax.readers.sources import Source

T = TypeVar("T")
RawRow = tuple[int, list[str]]
"""A raw row is the number of the line that it starts on, and its cells."""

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
    """Take the next items, until they hold a few million characters."""
    taken = []
    total = 0
    for item in items:
        taken.append(item)
        total += size(item)
        if total > _AHEAD:
            break
    return taken


def filled_rows(rows: list[list[str]]) -> list[list[str]]:
    """Return the rows that are not blank."""
    return [row for row in rows if any(map(str.strip, row))]


def usual_width(rows: Iterable[Sequence[str]]) -> int:
    """Return the most common number of cells in the rows that are not blank."""
    widths = Counter(len(row) for row in rows if any(map(str.strip, row)))
    return max(widths, key=widths.__getitem__, default=0)


def preview(source: Source, delimiter: str) -> list[list[str]]:
    """Return the first rows, split leniently."""
    lines = source.head.split("\n")[:-1][:200] or [source.head]
    if delimiter == "\t":
        return [[cell.strip('"') for cell in line.split("\t")] for line in lines]
    return list(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True))


def possible_headers(source: Source, delimiter: str) -> list[list[str]]:
    """Return the first rows that are not blank. A row is emptied if its delimiters are only a sentence's commas."""
    rows = filled_rows(preview(source, delimiter))
    if delimiter != "\t" and usual_width(preview(source, "\t")) > 1:
        rows = [[] if "\t" in "".join(row) else row for row in rows]
    candidates = []
    for index, row in enumerate(rows[:TITLE_LINES]):
        neighbours = rows[index + 1 :] or rows[:index]
        is_sentence = len(row) > 1 and (usual_width(neighbours) == 1 or _is_list(row))
        candidates.append([] if is_sentence else row)
    return candidates


def _is_list(row: list[str]) -> bool:
    """Say whether the row ends as a list in prose does: "call, text, or write"."""
    return row[-1].lstrip().startswith(("or ", "and "))


class _Merit(NamedTuple):
    """This says how well a delimiter suits a file. The earlier fields count for more."""

    header_names: int
    splits_rows: bool
    evenness: float


def find_delimiter(source: Source, data: DataConfig) -> str:
    """Return the delimiter that brings out a header, or else the one that splits the rows most evenly."""
    merits = {delimiter: _merit(source, delimiter, data) for delimiter in DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    default = "," if source.suffix == ".csv" else "\t"
    if merits[best].splits_rows or merits[best] > merits[default]:
        return best
    return default


def _merit(source: Source, delimiter: str, data: DataConfig) -> _Merit:
    rows = filled_rows(preview(source, delimiter))
    name_counts = [sum(is_column_name(cell, data) for cell in row) for row in possible_headers(source, delimiter)]
    header_names = max(name_counts, default=0)
    if header_names == 1 and name_counts[0] == 0:  # one name counts only in the first row
        header_names = 0
    width = usual_width(rows)
    is_lone_name = header_names == 1 and len(rows[0]) == 1
    if width < 2 or is_lone_name:
        return _Merit(header_names, splits_rows=False, evenness=0)
    whole_rows = sum(len(row) == width for row in rows)
    if delimiter == "\t":  # a text may hold a tab without being quoted
        whole_rows += sum(len(row) > width for row in rows)

    return _Merit(header_names, splits_rows=True, evenness=whole_rows / len(rows))


def split(source: Source, delimiter: str) -> Iterator[RawRow]:
    """Split the whole source into rows."""
    if delimiter == "\t" and source.suffix != ".csv":
        return _split_tabs(source)
    first_line = source.head.lstrip().partition("\n")[0]
    is_spaced = 0 < first_line.count(delimiter) == first_line.count(f"{delimiter} ")  # as in `text, label`
    return _split_quoted(source.lines(keep_ends=True), source.name, delimiter, 1, is_spaced)


def _split_quoted(lines: Iterable[str], name: str, delimiter: str, first: int, is_spaced: bool) -> Iterator[RawRow]:
    """Split lines by CSV's rules for quotes. `first` is the number of the first line."""
    start = first
    size = 0

    def limited() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > RECORD_LIMIT + 2:
                raise too_long(f"{name}:{start}", "close its quote, or split it")
            yield line

    reader = csv.reader(limited(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    try:
        for cells in reader:
            yield start, cells
            start = first + reader.line_num
            size = 0
    except csv.Error as error:
        raise BertjaxError(
            f"{name}:{start}: a quote is not closed where it should be ({error}); "
            "put the whole cell in quotes and double those inside it"
        ) from None


def _split_tabs(source: Source) -> Iterator[RawRow]:
    """Split a TSV file. Some quote their cells and others, like GLUE's, hold stray quotes, but they start alike."""
    lines = source.lines(keep_ends=True)
    previous = ""
    for number, line in enumerate(lines, 1):
        if line.startswith('"') or '\t"' in line:
            yield from _split_from_quote(itertools.chain([line], lines), source.name, number, previous)
            return
        if line.strip():
            previous = line
        yield number, _split_plainly(line)


def _split_from_quote(lines: Iterator[str], name: str, first: int, previous: str) -> Iterator[RawRow]:
    """Split the rest of a TSV file, from its first quote. `previous` is the last row before that."""
    ahead = [next(lines), *look_ahead(lines, len)]
    rest = itertools.chain(ahead, lines)
    if _uses_quotes([previous, *ahead]):
        rows = _split_quoted(rest, name, "\t", first, is_spaced=False)
        return _never_joined(rows, name, first + len(ahead))
    if sum(bool(_DOUBLED.search(line)) for line in ahead) > 2:
        notice_once(f"{name} has both quoted cells and stray quotes; all are kept as text")
    return enumerate(map(_split_plainly, rest), first)


def _never_joined(rows: Iterator[RawRow], name: str, first_unseen: int) -> Iterator[RawRow]:
    """Refuse a row that two stray quotes made of several, past the lines that settled the quoting."""
    for number, cells in rows:
        if number >= first_unseen and len(cells) > 1:
            lines = "\t".join(cells).split("\n")
            if len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
                raise BertjaxError(f"{name}:{number}: a stray quote joins this row to the next; remove it")
        yield number, cells


def _split_plainly(line: str) -> list[str]:
    line = line.rstrip("\r\n")
    return line.split("\t") if line else []


def _uses_quotes(lines: list[str]) -> bool:
    """Say whether the quotes are well formed, and join lines only where those would not be whole rows."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    quoted_rows = []
    parsed_lines = 0
    try:
        for row in reader:
            quoted_rows.append(row)
            parsed_lines = reader.line_num
    except csv.Error:
        is_cut_by_look_ahead = reader.line_num == len(lines) and sum(map(len, lines)) > _AHEAD and parsed_lines > 1
        if not is_cut_by_look_ahead:
            return False
    plain_rows = [_split_plainly(line) for line in lines[:parsed_lines]]
    if len(quoted_rows) < len(plain_rows):
        return _misfits(quoted_rows) < _misfits(plain_rows)
    return _misfits(quoted_rows) <= _misfits(plain_rows)


def _misfits(rows: list[list[str]]) -> int:
    """Count the rows that do not have the usual width."""
    width = usual_width(rows)
    return sum(len(row) != width for row in filled_rows(rows))
