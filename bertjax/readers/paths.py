"""Columns that lie inside nested cells, such as `meta.title` or `answers[0].text`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bertjax.readers.cells import nested
from bertjax.readers.columns import Row, columns_of

ABSENT = object()
"""What a path gives where it leads to nothing. None is a value."""

_INDEX = re.compile(r"-?\d{1,9}")


def follow(fields: Mapping[str, Any], path: str) -> Any:
    """A number picks an item of a list, and a name is looked up in each of its items."""
    return _follow(fields, re.findall(r"[^.\[\]]+", path) or [path])


def with_paths(rows: Iterator[Row], columns: Iterable[str | None]) -> Iterator[Row]:
    """Rows with a further column for each of these that is a path. A column that has the very name comes first."""
    paths = [column for column in dict.fromkeys(columns) if column and re.search(r"[.\[]", column)]
    return (_extended(row, paths) for row in rows) if paths else rows


def _extended(row: Row, paths: Sequence[str]) -> Row:
    fields = row.fields
    found = {path: cell for path in paths if path not in fields and (cell := follow(fields, path)) is not ABSENT}
    if row.problem or not found:
        return row
    names = row.columns.names
    columns = columns_of((*names, *found), row.columns.data)
    return Row(row.origin, columns, (*row.cells[: len(names)], *found.values()))


def _follow(cell: Any, steps: Sequence[str]) -> Any:
    if not steps:
        return cell
    cell = nested(cell)
    if isinstance(cell, Mapping):
        for count in range(len(steps), 0, -1):  # a key may have dots of its own
            if (key := ".".join(steps[:count])) in cell:
                return _follow(cell[key], steps[count:])
    if not isinstance(cell, list):
        return ABSENT
    if _INDEX.fullmatch(steps[0]):
        index = int(steps[0])
        return _follow(cell[index], steps[1:]) if -len(cell) <= index < len(cell) else ABSENT
    found = [part for item in cell if (part := _follow(item, steps)) is not ABSENT]
    if cell and not found:
        return ABSENT
    return [item for part in found for item in (part if isinstance(part, list) else [part])]
