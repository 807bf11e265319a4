"""Read several labels a row, from a list in one cell or from a column of 0s and 1s for each label."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import LABEL_SETS, Columns, Row
from bertjax.readers.records import class_label, read_by_column, read_records
from bertjax.readers.sources import Source

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False, "none": False}
_MARKS = re.compile("[|;,]")
_ROW_NUMBER = re.compile(r"|id|idx|index|unnamed:\d+")


def read_label_sets(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Return records whose label is a tuple of names, which may be empty."""
    if not labelled:
        return read_records(files, data, labelled=False)
    return read_by_column(files, data, _LabelSetReader, "labels")


class _LabelSetReader:
    """This reads a row's labels, in the form that the source's first rows have.

    Those rows tell which columns hold flags, so that one wrong cell is an error and not a lost label.
    """

    def __init__(self, source: Source, sample: list[Row]) -> None:
        self._name = source.name
        are_flags: dict[str, list[bool]] = defaultdict(list)
        for row in sample:
            for name, cell in zip(row.columns.canonical, row.cells, strict=False):
                if not cells.is_empty(cell) and not _ROW_NUMBER.fullmatch(name):
                    are_flags[name].append(_flag(cell) is not None)
        self._mostly_flags = {name for name, column in are_flags.items() if 2 * sum(column) >= len(column)}
        self._only_flags = {name for name, column in are_flags.items() if all(column)}
        self._not_flags = are_flags.keys() - self._mostly_flags
        # No set repeats a name, so three 0s and 1s in a list are always flags.
        self._fewest_flags = 2 if _has_two_flags(source, sample) else 3
        self._lone_labels = _lone_labels(sample)
        self._has_hashes = any(map(self._is_joined_by_hashes, self._lone_labels))
        self._flag_columns = functools.lru_cache(self._find_flag_columns)

    def __call__(self, row: Row) -> tuple[str, ...]:
        indices = self._flag_columns(row.columns)
        if indices:
            return _flagged_names(row, indices)
        cell = row.label(LABEL_SETS)
        flags = cells.by_class(cell)
        if flags is not None:
            return tuple(map(class_label, cells.true_classes(flags)))
        if isinstance(cell, str) and (self._has_hashes or self._is_joined_by_hashes(cell)):
            cell = cells.split_at_hashes(cell)
        names = _listed(cell)
        if len(names) >= self._fewest_flags and _are_flags(names):
            return tuple(str(index) for index, name in enumerate(names) if _flag(name))
        return tuple(dict.fromkeys(names))

    def _is_joined_by_hashes(self, cell: str) -> bool:
        """Say whether hashes join labels, as in doccano. A name may hold a hash too, so some part must occur alone."""
        if "#" not in cell or _MARKS.search(cell):
            return False
        parts = cells.split_at_hashes(cell)
        return len(parts) > 1 and not self._lone_labels.isdisjoint(parts)

    def _find_flag_columns(self, columns: Columns) -> list[int]:
        """Return the column of each label, or none if the labels are listed in one cell."""
        list_index = columns.find(LABEL_SETS, columns.data.label)
        if list_index is not None:
            # A usual name such as "quality" may also be one label among others.
            name = columns.canonical[list_index]
            is_one_of_several = name in self._only_flags and len(self._mostly_flags) > 1
            if columns.data.label or name in ("label", "labels") or not is_one_of_several:
                return []
        indices = [index for index, name in enumerate(columns.names) if name.strip() in columns.data.labels]
        if not indices:
            for index, name in enumerate(columns.canonical):
                if name not in self._not_flags and index not in columns.texts and not _ROW_NUMBER.fullmatch(name):
                    indices.append(index)
        if not indices or not self._mostly_flags:
            return []
        names = [columns.names[index] for index in indices]
        notice_once(f"{self._name}: the labels are the columns {some(names, 12)}")
        return indices


def _flagged_names(row: Row, indices: list[int]) -> tuple[str, ...]:
    """Return the names of those of these columns that hold a 1."""
    cells_by_name = {row.columns.names[index].strip(): row.cells[index] for index in indices}
    names = []
    for name, cell in cells_by_name.items():
        flag = _flag(cell)
        if flag is None:
            raise BertjaxError(f"{name!r} is {cells.shown(cell)}, not 0 or 1; data.labels can list the columns")
        if flag:
            names.append(name)
    return tuple(names)


def _flag(cell: Any) -> bool | None:
    """Return the cell as a yes or a no, or None if it is neither."""
    if type(cell) is cells.Merged:
        return None
    written = str(cell).strip().lower()
    if written in _FLAGS:
        return _FLAGS[written]
    number = cells.whole_number(written)
    return bool(number) if number in (0, 1) else None


def _has_two_flags(source: Source, sample: list[Row]) -> bool:
    """Say whether every list is a pair of flags. One [1, 0] among other lists is the set of both classes."""
    lists = set()
    for row in sample:
        with contextlib.suppress(BertjaxError):  # a bad row is reported when it is read
            names = _listed(row.label(LABEL_SETS))
            if not _are_flags(names):
                return False
            if names:
                lists.add(tuple(names))
    if lists == {("0", "1")}:
        notice_once(f"{source.name}: every label is [0, 1], which is taken for a flag a class and not for both classes")
    return all(len(names) == 2 for names in lists)


def _lone_labels(sample: list[Row]) -> set[str]:
    """Return the texts in the label column, or none if it has the usual marks between labels."""
    written = set()
    for row in sample:
        with contextlib.suppress(BertjaxError):  # a bad row is reported when it is read
            cell = row.label(LABEL_SETS)
            if isinstance(cell, str):
                written.add(cell.strip())
    if any(map(_MARKS.search, written)):
        return set()
    return written


def _are_flags(names: list[str]) -> bool:
    return all(type(name) is str and name in ("0", "1", "true", "false") for name in names)


def _listed(cell: Any) -> list[str]:
    """Return the labels in a cell that holds a list, or a text with marks between them."""
    items = cells.nested(cell)
    if not isinstance(items, list):
        items = _split_labels(cells.text(cell, "label").strip())
    return [class_label(item) for item in items if item is None or not cells.is_empty(item)]


def _split_labels(written: str) -> list[str]:
    if written.startswith("[") and written.endswith("]"):
        written = written[1:-1]
    for mark in "|;,":
        if mark in written:
            return written.split(mark)
    if re.fullmatch("[01]( [01])+", written):
        return written.split(" ")
    return [written]
