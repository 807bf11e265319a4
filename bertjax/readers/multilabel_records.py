"""Several labels a row: a list in one cell, or a column of 0 and 1 for each label."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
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
_ROW_NUMBER = re.compile(r"|id|idx|index|unnamed:\d+")


def read_label_sets(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is a tuple of names, which may be empty."""
    if not labelled:
        return read_records(files, data, labelled=False)
    return read_by_column(files, data, label_set_reader, "labels")


def label_set_reader(source: Source, sample: list[Row]) -> Callable[[Row], tuple[str, ...]]:
    """The first rows tell which columns hold flags, so that one wrong cell is an error and not a lost label."""
    seen: dict[str, list[bool]] = defaultdict(list)
    for row in sample:
        for name, cell in zip(row.columns.canonical, row.cells, strict=False):
            if not cells.is_empty(cell) and not _ROW_NUMBER.fullmatch(name):
                seen[name].append(_flag(cell) is not None)
    others = {name for name, are_flags in seen.items() if 2 * sum(are_flags) < len(are_flags)}
    flagged = seen.keys() - others
    has_two_flags = _has_two_flags(source, sample)
    has_hashes = _are_joined_by_hashes(sample)

    @functools.lru_cache
    def flag_columns(columns: Columns) -> list[int]:
        index = columns.find(LABEL_SETS, columns.data.label)
        if index is not None:  # a usual name such as "quality" may also be one label among others
            name = columns.canonical[index]
            is_one_of_several = flagged > {name} and all(seen[name]) and name not in ("label", "labels")
            if columns.data.label or not is_one_of_several:
                return []
        found = [index for index, name in enumerate(columns.names) if name.strip() in columns.data.labels] or [
            index
            for index, name in enumerate(columns.canonical)
            if name not in others and index not in columns.texts and not _ROW_NUMBER.fullmatch(name)
        ]
        if not found or not flagged:
            return []
        notice_once(f"{source.name}: the labels are the columns {some((columns.names[at] for at in found), 12)}")
        return found

    def read(row: Row) -> tuple[str, ...]:
        flags = {row.columns.names[index].strip(): row.cells[index] for index in flag_columns(row.columns)}
        for name, cell in flags.items():
            if _flag(cell) is None:
                raise BertjaxError(f"{name!r} is {cells.shown(cell)}, not 0 or 1; data.labels can list the columns")
        if flags:
            return tuple(name for name, cell in flags.items() if _flag(cell))
        cell = row.label(LABEL_SETS)
        if (by_class := cells.by_class(cell)) is not None:
            return tuple(map(class_label, cells.true_classes(by_class)))
        names = _listed(cells.at_hashes(cell) if has_hashes and isinstance(cell, str) else cell)
        if _are_flags(names) and len(names) > (1 if has_two_flags else 2):  # no set repeats a name
            return tuple(str(index) for index, name in enumerate(names) if _flag(name))
        return tuple(dict.fromkeys(names))

    return read


def _flag(cell: Any) -> bool | None:
    if type(cell) is cells.Merged:
        return None
    written = str(cell).strip().lower()
    return _FLAGS[written] if written in _FLAGS else {0: False, 1: True, None: None}.get(cells.whole_number(written))


def _has_two_flags(source: Source, sample: list[Row]) -> bool:
    """One [1, 0] may be the set of both classes. A column of nothing but such pairs is flags."""
    lists = set()
    for row in sample:
        with contextlib.suppress(BertjaxError):  # the row's own turn will come
            if names := _listed(row.label(LABEL_SETS)):
                lists.add(tuple(names) if _are_flags(names) else ())
    if lists == {("0", "1")}:
        notice_once(f"{source.name}: every label is [0, 1], which is taken for a flag a class and not for both classes")
    return all(len(names) == 2 for names in lists)


def _are_joined_by_hashes(sample: list[Row]) -> bool:
    """As doccano joins them. A hash is also found inside names, so some part must occur as a label by itself."""
    written = set()
    for row in sample:
        with contextlib.suppress(BertjaxError):  # the row's own turn will come
            if isinstance(cell := row.label(LABEL_SETS), str):
                written.add(cell.strip())
    joined = [parts for cell in written if len(parts := cells.at_hashes(cell)) > 1]
    has_other_marks = any(re.search("[|;,]", cell) for cell in written)
    return not has_other_marks and any(not written.isdisjoint(parts) for parts in joined)


def _are_flags(names: list[str]) -> bool:
    return all(type(name) is str and name in ("0", "1", "true", "false") for name in names)


def _listed(cell: Any) -> list[str]:
    items = cells.nested(cell)
    if not isinstance(items, list):
        written = cells.text(cell, "label").strip()
        written = written[1:-1] if written[:1] + written[-1:] == "[]" else written
        marks = "|;," + " " * bool(re.fullmatch("[01]( [01])+", written))
        items = written.split(next((mark for mark in marks if mark in written), ","))
    return [class_label(item) for item in items if item is None or not cells.is_empty(item)]
