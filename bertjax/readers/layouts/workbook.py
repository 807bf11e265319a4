"""The rows of an Excel workbook's sheet."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError, reported_as, require, some
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig
from bertjax.readers.cells import Merged
from bertjax.readers.decoding import check_unpacked
from bertjax.readers.layouts.delimited import RawRow
from bertjax.readers.layouts.headers import find_header, guess_names
from bertjax.readers.sources import Source

_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_BLOCK = 1 << 20


class _Range(NamedTuple):
    """Rows and columns count from 1, and the last ones are included."""

    left: int
    top: int
    right: int
    bottom: int


def read_sheet(source: Source, data: DataConfig) -> Iterator[RawRow]:
    """The first visible sheet that holds a table, as text."""
    openpyxl = require("openpyxl", "openpyxl", f"reading {source.name}")
    with reported_as(f"{source.name} is damaged or is not an xlsx file"), source.whole_file().open("rb") as raw:
        parts = zipfile.ZipFile(raw)  # which never unpacks more than the size that a part states
        if "[Content_Types].xml" not in parts.namelist() and not any("xl/" in one for one in parts.namelist()):
            raise BertjaxError(f"{source.name} is an archive of {some(parts.namelist())}; unzip it, and name its files")
        check_unpacked(source.name, sum(one.file_size for one in parts.filelist), source.path.stat().st_size, False)
        # Programs write a text that starts with = as a formula, and leave it to Excel to compute.
        is_computed = not any(b'fullCalcOnLoad="1"' in parts.read(one) for one in parts.namelist() if "workbook" in one)
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
            typed = book if is_computed else openpyxl.load_workbook(raw, read_only=True)
        sheet = _chosen([sheet for sheet in book.worksheets if sheet.sheet_state == "visible"], source.name, data)
        # A sheet that is read as a stream does not know its merged cells, which are listed after its rows.
        ranges = [_Range(*openpyxl.utils.range_boundaries(one)) for one in _merged_in(parts, sheet._worksheet_path)]
        yield from _unmerged(_rows(sheet, typed[sheet.title], source.name), ranges)


def _chosen(sheets: list[Any], name: str, data: DataConfig) -> Any:
    """Sheets with one header may be parts of the data, or its training and its test set."""
    merits = []
    headers = []
    for sheet in sheets:
        rows = [cells for _, cells in itertools.islice(_rows(sheet, sheet, name), 100)]
        at = find_header(rows, data)
        names = 2 if at is not None else len(guess_names(rows))
        merits.append((names > 1, min(names, 1), any(rows)))
        headers.append(rows[at] if at is not None and any(rows[at + 1 :]) else None)
    best = merits.index(max(merits))
    alike = [sheet.title for sheet, header in zip(sheets, headers, strict=True) if header and header == headers[best]]
    if len(alike) > 1:
        remedy = "save each as a file of its own, or hide all but the one to read"
        raise BertjaxError(f"{name} has the same columns in the sheets {some(alike)}; {remedy}")
    if len(sheets) > 1:
        notice_once(f"{name} has {len(sheets)} sheets; reading only {sheets[best].title!r}")
    return sheets[best]


def _merged_in(parts: zipfile.ZipFile, path: str) -> set[str]:
    found: set[str] = set()
    with parts.open(path) as part:
        previous = b""
        while block := part.read(_BLOCK):
            found.update(one.decode() for one in _MERGED.findall(previous + block))
            previous = block[-100:]
    return found


def _unmerged(rows: Iterator[RawRow], ranges: list[_Range]) -> Iterator[RawRow]:
    """A merged cell's value holds for each of its rows, but only for its first column, as a title's does."""
    waiting = sorted(ranges, key=lambda one: one.top, reverse=True)
    values: dict[_Range, str] = {}
    widest = 0
    for number, cells in rows:
        widest = max(widest, len(cells))
        values = {one: value for one, value in values.items() if number <= one.bottom}
        while waiting and waiting[-1].top <= number:
            one = waiting.pop()
            values[one] = cells[one.left - 1] if one.left <= len(cells) else ""
        if values and not cells:  # the rest of a row that is merely tall
            continue
        for one, value in values.items():
            if value:
                right = min(one.right, widest)
                cells += [""] * (right - len(cells))
                cells[one.left - 1 : right] = [value, *[Merged()] * (right - one.left)]
        yield number, cells


def _rows(sheet: Any, typed: Any, name: str) -> Iterator[RawRow]:
    """`typed` is the sheet with its formulas, which stand in for values that were never computed."""
    sheet.reset_dimensions()  # some writers state too few rows
    typed.reset_dimensions()
    formulas = None if typed is sheet else iter(typed.values)
    is_said = False
    for number, row in enumerate(sheet.values, 1):
        values = [value or written for value, written in zip(row, next(formulas), strict=True)] if formulas else row
        if tuple(values) != tuple(row) and not is_said:
            notice_once(f"{name}: cells that start with = and have no computed value are read as text")
            is_said = True
        cells = [_as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).replace("_x000D_", "\r")
