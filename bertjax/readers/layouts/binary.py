"""The rows of Parquet files and Excel workbooks."""

import datetime
import itertools
import json
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from bertjax.base.errors import reported_as, require
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig, with_classes
from bertjax.readers.columns import Columns, Row
from bertjax.readers.decoding import RECORD_LIMIT, check_unpacked
from bertjax.readers.layouts.delimited import RawRow
from bertjax.readers.layouts.headers import find_header, guess_names
from bertjax.readers.sources import Source


def read_parquet(source: Source, data: DataConfig) -> Iterator[Row]:
    parquet = require("pyarrow.parquet", "pyarrow", f"reading {source.name}")
    # Without a buffer size, pyarrow reads a whole row group at once, and one group may be the whole file.
    options = {"buffer_size": 1 << 20, "pre_buffer": False}
    with reported_as(f"{source.name} is damaged"), parquet.ParquetFile(source.whole_file(), **options) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [[group.column(index) for index in range(group.num_columns)] for group in groups]
        sizes = [sum(one.total_uncompressed_size + 4 * one.num_values for one in group) for group in chunks]
        packed, largest, unpacked = source.path.stat().st_size, max([1, *sizes]), 0
        check_unpacked(source.name, largest, packed, is_streamed=False)
        at_once = min((100 * packed + 4 * RECORD_LIMIT) // largest, 256)  # each row may repeat one value of that size
        columns, number = Columns(file.schema_arrow.names, data), itertools.count(1)
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}
        for batch in file.iter_batches(at_once, use_threads=False):
            check_unpacked(source.name, unpacked := unpacked + batch.nbytes, packed, is_streamed=True)
            for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                named = tuple(map(with_classes, cells, map(features.get, columns.names))) if features else cells
                yield Row(f"{source.name}, row {next(number)}", columns, named)


def read_sheet(source: Source, data: DataConfig) -> Iterator[RawRow]:
    """The first visible sheet that holds a table, as text."""
    openpyxl = require("openpyxl", "openpyxl", f"reading {source.name}")

    def merit(sheet: Any) -> tuple[bool, int, bool]:
        rows = [cells for _, cells in itertools.islice(_rows(sheet, sheet, source.name), 100)]
        names = 2 if find_header(rows, data) is not None else len(guess_names(rows))
        return names > 1, min(names, 1), any(rows)

    with reported_as(f"{source.name} is damaged or is not an xlsx file"), source.whole_file().open("rb") as raw:
        parts = zipfile.ZipFile(raw)  # which never unpacks more than the size that a part states
        check_unpacked(source.name, sum(one.file_size for one in parts.filelist), source.path.stat().st_size, False)
        # Programs write a text that starts with = as a formula, and leave it to Excel to compute.
        is_computed = not any(b'fullCalcOnLoad="1"' in parts.read(one) for one in parts.namelist() if "workbook" in one)
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
            typed = book if is_computed else openpyxl.load_workbook(raw, read_only=True)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheet = max(sheets, key=merit)
        if len(sheets) > 1:
            notice_once(f"{source.name} has {len(sheets)} sheets; reading only {sheet.title!r}")
        yield from _rows(sheet, typed[sheet.title], source.name)


def _rows(sheet: Any, typed: Any, name: str) -> Iterator[RawRow]:
    """`typed` is the sheet with its formulas, which stand in for values that were never computed."""
    sheet.reset_dimensions()  # some writers state too few rows
    typed.reset_dimensions()
    formulas = None if typed is sheet else iter(typed.values)
    for number, row in enumerate(sheet.values, 1):
        values = [value or written for value, written in zip(row, next(formulas), strict=True)] if formulas else row
        if tuple(values) != tuple(row):
            notice_once(f"{name}: cells that start with = and have no computed value are read as text")
        cells = [_as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).replace("_x000D_", "\r")
