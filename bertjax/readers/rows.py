"""From rows to records, with an account of every row that is skipped and every column that is not read."""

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
    error: str


# A task's `read` gives only records, and most callers want no more. Those that do listen here.
_skipped: contextvars.ContextVar[list[Skipped]] = contextvars.ContextVar("skipped")
_rows: contextvars.ContextVar[list[tuple[Row, bool]]] = contextvars.ContextVar("rows")


def with_skipped(records: Iterable[Record]) -> Iterator[Record | Skipped]:
    """Records that are read as they are asked for, and between them the rows that `data.skip_bad_rows` left out."""
    context, remaining, skipped = contextvars.copy_context(), iter(records), list[Skipped]()
    context.run(_skipped.set, skipped)
    while (record := context.run(lambda: next(remaining, None))) is not None:
        yield from skipped
        skipped.clear()
        yield record
    yield from skipped


def noting_rows(records: Iterable[Record], note: Callable[[Row], None]) -> Iterator[Record]:
    """`note` gets the row of each record, and each skipped row, in their order."""
    context, remaining, seen = contextvars.copy_context(), iter(records), list[tuple[Row, bool]]()
    context.run(_rows.set, seen)
    own = None
    while True:
        record = context.run(lambda: next(remaining, None))
        for row, is_skipped in seen:
            if is_skipped:
                note(row)
            else:
                own = row
        seen.clear()
        if record is None:
            return
        note(own or Row(record.origin))  # a row may hold several records
        yield record


def sample_of(rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The good rows among the first, and all the rows."""
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    return [row for row in sample if not row.problem], itertools.chain(sample, rows)


def to_records(
    source: Source, rows: Iterable[Row], data: DataConfig, labelled: bool, convert: Callable[[Row], tuple[Any, Any]]
) -> Iterator[Record]:
    """`convert` gives a row's text and label. Its errors get the row's origin, and make the row a bad one."""
    checked: set[tuple[str, ...]] = set()
    last, missing = None, None
    tally = _Tally()
    rows = iter(rows)
    for row in rows:
        if row.problem in _HARMLESS and not data.skip_bad_rows:
            tally.add(_HARMLESS[row.problem], row.origin)
            continue
        watched = None if row.columns is last else _Watched(row.cells)
        try:
            if row.problem:
                raise BertjaxError(row.problem)
            text, label = convert(row if watched is None else row._replace(cells=watched))
        except BertjaxError as error:
            problem = f"{row.origin} {error}" if row.problem.startswith("must be") else f"{row.origin}: {error}"
            is_missing = isinstance(error, MissingColumn)
            if not data.skip_bad_rows:
                may_skip = not source.listed and (last is not None or _any_is_good(rows, convert))
                hint = "; to leave such rows out, set data.skip_bad_rows=true" if may_skip else ""
                raise (MissingColumn if is_missing else BertjaxError)(problem + hint) from None
            missing = missing or (problem if is_missing else None)
            tally.add("skipped {} bad rows", problem)
            _skipped.get([]).append(Skipped(problem))
            _rows.get([]).append((row, True))
            continue
        last = row.columns
        if watched is not None and (names := tuple(last.names)) not in checked:
            checked.add(names)
            _report_unread(source, last, watched.read, labelled)
        if label is not None and _has_empty(text):
            tally.add("{} examples have an empty text", row.origin)  # valid, but as often a row of totals or units
        _rows.get([]).append((row, False))
        yield Record(text, label, row.origin)
    if missing and last is None:
        raise MissingColumn(missing)
    for what, (count, first) in tally.items():
        say = notice if data.skip_bad_rows or not labelled else notice_once  # as training reads a file twice
        say(f"{what.format(count)}, the first at {first}")


def _any_is_good(rows: Iterator[Row], convert: Callable[[Row], Any]) -> bool:
    """Where all rows are bad in the same way, skipping them is no remedy."""
    with contextlib.suppress(BertjaxError):
        for row in itertools.islice(rows, SAMPLE_ROWS):
            with contextlib.suppress(BertjaxError):
                if not row.problem and convert(row):
                    return True
    return False


def _has_empty(text: Any) -> bool:
    """A list has a row's several examples."""
    if isinstance(text, list) and text:
        return any(map(_has_empty, text))
    return not text or (isinstance(text, tuple) and "" in text)


class _Tally(dict[str, tuple[int, str]]):
    """How often each thing happened, and where first."""

    def add(self, what: str, origin: str) -> None:
        count, first = self.get(what, (0, origin))
        self[what] = count + 1, first


class _Watched(list[Any]):
    """Cells that remember which of them were read, so that no task has to list the columns that it uses."""

    def __init__(self, cells: Iterable[Any]) -> None:
        super().__init__(cells)
        self.read: set[Any] = set()

    def __getitem__(self, index: Any) -> Any:
        self.read.add(index)
        return super().__getitem__(index)


def _report_unread(source: Source, table: Columns, read: Collection[int], labelled: bool) -> None:
    """Names that mean something to some task, but for the kinds of column that the user has chosen."""

    def matters(name: str) -> bool:
        if _OF_TRAINING.fullmatch(name):
            return labelled
        if name in _LABELS:
            return labelled and not table.data.label
        return columns.is_column_name(name, table.data) and not table.data.text and not name.endswith(("id", "idx"))

    if unread := [table.names[at] for at, name in enumerate(table.canonical) if at not in read and matters(name)]:
        used = some(table.names[at] for at in sorted(read))
        remedy = "data.text, data.text_pair and data.label choose others"
        notice_once(f"{source.name}: {used} are read, and not {some(unread, 12)}; {remedy}")
