"""A path, such as `meta.title` or `answers[0].text`, names a column that lies inside a nested cell."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bertjax.readers.cells import nested
from bertjax.readers.columns import Row, columns_of

ABSENT = object()
"""A path that leads to nothing gives this, since None is a value."""

_INDEX = re.compile(r"-?\d{1,9}")


def follow(fields: Mapping[str, Any], path: str) -> Any:
    """Return the value at a path. In a list, a number picks one item, and a name is looked up in every item."""
    return _follow(fields, re.findall(r"[^.\[\]]+", path) or [path])


def with_paths(rows: Iterator[Row], columns: Iterable[str | None]) -> Iterator[Row]:
    """Add a column to the rows for each of `columns` that is a path, unless they have one of that very name."""
    paths = [column for column in dict.fromkeys(columns) if column and re.search(r"[.\[]", column)]
    if not paths:
        return rows
    return (_extended(row, paths) for row in rows)


def _extended(row: Row, paths: Sequence[str]) -> Row:
    fields = row.fields
    added = {}
    for path in paths:
        if path not in fields:
            cell = follow(fields, path)
            if cell is not ABSENT:
                added[path] = cell
    if row.problem or not added:
        return row
    names = row.columns.names
    columns = columns_of((*names, *added), row.columns.data)
    return Row(row.origin, columns, (*row.cells[: len(names)], *added.values()))


def _follow(cell: Any, steps: Sequence[str]) -> Any:
    if not steps:
        return cell
    cell = nested(cell)
    if isinstance(cell, Mapping):
        for count in range(len(steps), 0, -1):  # a key may itself have dots
            key = ".".join(steps[:count])
            if key in cell:
                return _follow(cell[key], steps[count:])
    if not isinstance(cell, list):
        return ABSENT
    if not _INDEX.fullmatch(steps[0]):
        return _follow_each(cell, steps)
    index = int(steps[0])
    if -len(cell) <= index < len(cell):
        return _follow(cell[index], steps[1:])
    return ABSENT


def _follow_each(items: list[Any], steps: Sequence[str]) -> Any:
    """Follow the steps from each item, and return one flat list of what they lead to."""
    values = [_follow(item, steps) for item in items]
    if values and all(value is ABSENT for value in values):
        return ABSENT
    flat = []
    for value in values:
        if isinstance(value, list):
            flat.extend(value)
        elif value is not ABSENT:
            flat.append(value)
    return flat
