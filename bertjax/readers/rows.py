"""Turn rows into records, and account for every row that is skipped and every column that is not read."""

import contextlib
import contextvars
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice, notice_once
from bertjax.core.data_config import DataConfig
from bertjax.core.task import Record
from bertjax.readers import columns
from bertjax.readers.columns import Columns, MissingColumn, Row, canonical
from bertjax.readers.layouts.headers import SAMPLE_ROWS
from bertjax.readers.sources import Source

_LABELS = {*map(canonical, (*columns.LABEL_SETS, *columns.SCORES, *columns.TAGS, *columns.ANSWERS, *columns.CORRECT))}
_HARMLESS = {
    columns.EMPTY: "skipped {} blank lines",
    columns.REPEATED: "skipped {} repeats of the header",
    columns.REJECTED: "left out {} tasks that were rejected or ignored",
    columns.NO_POSITIVE: "left out {} queries that have no positive passage",
}
_OF_TRAINING = re.compile(rf"{columns.NEGATIVE.pattern}|(sample|example)?weights?")


class Skipped(NamedTuple):
    """This stands in the place of a row that `data.skip_bad_rows` left out."""

    error: str


# A task's `read` gives only records, and most callers want no more. Those that do listen here.
_skipped: contextvars.ContextVar[list[Skipped]] = contextvars.ContextVar("skipped")
_rows: contextvars.ContextVar[list[tuple[Row, bool]]] = contextvars.ContextVar("rows")


def with_skipped(records: Iterable[Record]) -> Iterator[Record | Skipped]:
    """Yield the records, with a `Skipped` for each row that was left out. The records must be read lazily."""
    remaining = iter(records)
    skipped: list[Skipped] = []
    context = contextvars.copy_context()
    context.run(_skipped.set, skipped)
    while True:
        record = context.run(lambda: next(remaining, None))
        yield from skipped
        skipped.clear()
        if record is None:
            return
        yield record


def noting_rows(records: Iterable[Record], note: Callable[[Row], None]) -> Iterator[Record]:
    """Yield the records, and call `note` with the row of each and with each skipped row, in their order."""
    remaining = iter(records)
    seen: list[tuple[Row, bool]] = []
    context = contextvars.copy_context()
    context.run(_rows.set, seen)
    current_row = None
    while True:
        record = context.run(lambda: next(remaining, None))
        for row, is_skipped in seen:
            if is_skipped:
                note(row)
            else:
                current_row = row
        seen.clear()
        if record is None:
            return
        note(current_row or Row(record.origin))  # a row may hold several records
        yield record


def sample_of(rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """Return the good rows among the first, and an iterator that still has all the rows."""
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    return [row for row in sample if not row.problem], itertools.chain(sample, rows)


def to_records(
    source: Source, rows: Iterable[Row], data: DataConfig, labelled: bool, convert: Callable[[Row], tuple[Any, Any]]
) -> Iterator[Record]:
    """Yield a record for each good row. `convert` returns a row's text and label, or raises to make it a bad row."""
    checked_headers: set[tuple[str, ...]] = set()
    good_columns = None  # those of the last good row
    missing_column = None
    tally = _Tally()
    rows = iter(rows)
    for row in rows:
        if row.problem in _HARMLESS and not data.skip_bad_rows:
            tally.add(_HARMLESS[row.problem], row.origin)
            continue
        watched = None
        try:
            if row.problem:
                raise BertjaxError(row.problem)
            if row.columns is good_columns:
                text, label = convert(row)
            else:
                watched = _Watched(row.cells)
                text, label = convert(row._replace(cells=watched))
        except BertjaxError as error:
            problem = _with_origin(row, error)
            if not data.skip_bad_rows:
                if not source.listed and (good_columns is not None or _any_is_good(rows, convert)):
                    problem += "; to leave such rows out, set data.skip_bad_rows=true"
                if isinstance(error, MissingColumn):
                    raise MissingColumn(problem) from None
                raise BertjaxError(problem) from None
            if isinstance(error, MissingColumn) and missing_column is None:
                missing_column = problem
            tally.add("skipped {} bad rows", problem)
            _skipped.get([]).append(Skipped(problem))
            _rows.get([]).append((row, True))
            continue
        good_columns = row.columns
        if watched is not None and tuple(good_columns.names) not in checked_headers:
            checked_headers.add(tuple(good_columns.names))
            _report_unread(source, good_columns, watched.read, labelled)
        if label is not None and _has_empty(text):
            tally.add("{} examples have an empty text", row.origin)  # valid, but as often a row of totals or units
        _rows.get([]).append((row, False))
        yield Record(text, label, row.origin)
    if missing_column and good_columns is None:
        raise MissingColumn(missing_column)
    say = notice if data.skip_bad_rows or not labelled else notice_once  # as training reads a file twice
    for message, (count, first) in tally.items():
        say(f"{message.format(count)}, the first at {first}")


def _with_origin(row: Row, error: BertjaxError) -> str:
    if row.problem.startswith("must be"):  # as in "texts[3] must be a string"
        return f"{row.origin} {error}"
    return f"{row.origin}: {error}"


def _any_is_good(rows: Iterator[Row], convert: Callable[[Row], Any]) -> bool:
    """Say whether one of the next rows can be read. If none can, skipping bad rows is no remedy."""
    with contextlib.suppress(BertjaxError):
        for row in itertools.islice(rows, SAMPLE_ROWS):
            with contextlib.suppress(BertjaxError):
                if not row.problem and convert(row):
                    return True
    return False


def _has_empty(text: Any) -> bool:
    """Say whether a text, or one of a pair, is empty. A list holds the texts of a row's several examples."""
    if isinstance(text, list) and text:
        return any(map(_has_empty, text))
    return not text or (isinstance(text, tuple) and "" in text)


class _Tally(dict[str, tuple[int, str]]):
    """A tally counts how often each message applies, and remembers where it first did."""

    def add(self, message: str, origin: str) -> None:
        count, first = self.get(message, (0, origin))
        self[message] = (count + 1, first)


class _Watched(list[Any]):
    """These cells remember which of them were read, so that no task has to list the columns that it uses."""

    def __init__(self, cells: Iterable[Any]) -> None:
        super().__init__(cells)
        self.read: set[Any] = set()

    def __getitem__(self, index: Any) -> Any:
        self.read.add(index)
        return super().__getitem__(index)


def _report_unread(source: Source, table: Columns, read: Collection[int], labelled: bool) -> None:
    """Name the unread columns that mean something to some task, unless the user has chosen a column of their kind."""

    def matters(name: str) -> bool:
        if _OF_TRAINING.fullmatch(name):
            return labelled
        if name in _LABELS:
            return labelled and not table.data.label
        return columns.is_column_name(name, table.data) and not table.data.text and not name.endswith(("id", "idx"))

    unread = [table.names[index] for index, name in enumerate(table.canonical) if index not in read and matters(name)]
    if unread:
        used = some(table.names[index] for index in sorted(read))
        remedy = "data.text, data.text_pair and data.label choose others"
        notice_once(f"{source.name}: {used} are read, and not {some(unread, 12)}; {remedy}")
