"""Read the rows of one sheet of an Excel workbook."""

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
    """These cells are merged. Rows and columns count from 1, and the last ones are included."""

    left: int
    top: int
    right: int
    bottom: int


def read_sheet(source: Source, data: DataConfig) -> Iterator[RawRow]:
    """Yield the rows of the first visible sheet that holds a table, as text."""
    openpyxl = require("openpyxl", "openpyxl", f"reading {source.name}")
    with reported_as(f"{source.name} is damaged or is not an xlsx file"), source.whole_file().open("rb") as raw:
        archive = zipfile.ZipFile(raw)
        _check_archive(archive, source)
        is_computed = _is_computed(archive)
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
            with_formulas = book if is_computed else openpyxl.load_workbook(raw, read_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheet = _choose_sheet(visible, source.name, data)
        # A sheet that is read as a stream does not know its merged cells, which are listed after its rows.
        references = _merged_references(archive, sheet._worksheet_path)
        ranges = [_Range(*openpyxl.utils.range_boundaries(reference)) for reference in references]
        yield from _unmerged(_rows(sheet, with_formulas[sheet.title], source.name), ranges)


def _check_archive(archive: zipfile.ZipFile, source: Source) -> None:
    """Refuse a zip file that is not a workbook, or that unpacks to too much."""
    names = archive.namelist()
    if "[Content_Types].xml" not in names and not any("xl/" in name for name in names):
        raise BertjaxError(f"{source.name} is an archive of {some(names)}; unzip it, and name its files")
    size = sum(part.file_size for part in archive.filelist)  # zipfile never unpacks more than a part states
    check_unpacked(source.name, size, source.path.stat().st_size, is_streamed=False)


def _is_computed(archive: zipfile.ZipFile) -> bool:
    """Say whether formulas have values. Programs write a text that starts with = as one, for Excel to compute."""
    return not any(b'fullCalcOnLoad="1"' in archive.read(name) for name in archive.namelist() if "workbook" in name)


def _choose_sheet(sheets: list[Any], name: str, data: DataConfig) -> Any:
    """Return the first of the sheets that look most like a table."""
    merits = []
    headers = []
    for sheet in sheets:
        rows = [cells for _, cells in itertools.islice(_rows(sheet, sheet, name), 100)]
        header_index = find_header(rows, data)
        header = None
        if header_index is None:
            evident_columns = min(len(guess_names(rows)), 2)
        else:
            evident_columns = 2
            if any(rows[header_index + 1 :]):
                header = rows[header_index]
        merits.append((evident_columns, any(rows)))
        headers.append(header)
    best = merits.index(max(merits))

    # Sheets with one header may be parts of the data, or its training and its test set.
    alike = [sheet.title for sheet, header in zip(sheets, headers, strict=True) if header and header == headers[best]]
    if len(alike) > 1:
        remedy = "save each as a file of its own, or hide all but the one to read"
        raise BertjaxError(f"{name} has the same columns in the sheets {some(alike)}; {remedy}")
    if len(sheets) > 1:
        notice_once(f"{name} has {len(sheets)} sheets; reading only {sheets[best].title!r}")
    return sheets[best]


def _merged_references(archive: zipfile.ZipFile, path: str) -> set[str]:
    """Return the sheet's merged ranges, such as `A1:C1`."""
    references: set[str] = set()
    with archive.open(path) as part:
        previous = b""
        while block := part.read(_BLOCK):
            references.update(reference.decode() for reference in _MERGED.findall(previous + block))
            previous = block[-100:]
    return references


def _unmerged(rows: Iterator[RawRow], ranges: list[_Range]) -> Iterator[RawRow]:
    """Repeat a merged cell's value in each of its rows, but only in its first column, as suits a title."""
    waiting = sorted(ranges, key=lambda merged: merged.top, reverse=True)
    values: dict[_Range, str] = {}
    widest = 0
    for number, cells in rows:
        widest = max(widest, len(cells))
        values = {merged: value for merged, value in values.items() if number <= merged.bottom}
        while waiting and waiting[-1].top <= number:
            merged = waiting.pop()
            values[merged] = cells[merged.left - 1] if merged.left <= len(cells) else ""
        if values and not cells:  # the rest of a row that is merely tall
            continue
        for merged, value in values.items():
            if value:
                right = min(merged.right, widest)
                cells += [""] * (right - len(cells))
                cells[merged.left - 1 : right] = [value, *[Merged()] * (right - merged.left)]
        yield number, cells


def _rows(sheet: Any, with_formulas: Any, name: str) -> Iterator[RawRow]:
    """Yield a sheet's rows. The cells of `with_formulas` stand in for values that were never computed."""
    sheet.reset_dimensions()  # some writers state too few rows
    with_formulas.reset_dimensions()
    formula_rows = None if with_formulas is sheet else iter(with_formulas.values)
    has_warned = False
    for number, row in enumerate(sheet.values, 1):
        values = row
        if formula_rows is not None:
            values = [value or formula for value, formula in zip(row, next(formula_rows), strict=True)]
            if not has_warned and values != list(row):
                notice_once(f"{name}: cells that start with = and have no computed value are read as text")
                has_warned = True
        cells = [_as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "\r")
