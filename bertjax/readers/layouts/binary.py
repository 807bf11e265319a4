"""The rows of Parquet files and Excel workbooks."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from bertjax.base.errors import reported_as, require
from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import Columns, Row
from bertjax.readers.decoding import notice_once
from bertjax.readers.layouts.delimited import RawRow
from bertjax.readers.sources import Source


def read_parquet(source: Source, data: DataConfig) -> Iterator[Row]:
    parquet = require("pyarrow.parquet", "pyarrow", f"reading {source.name}")
    # Without a buffer size, pyarrow reads a whole row group at once, and one group may be the whole file.
    with (
        reported_as(f"{source.name} is damaged or is not an uncompressed Parquet file"),
        parquet.ParquetFile(source.whole_file(), buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        columns = Columns(file.schema_arrow.names, data)
        batches = file.iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in zip(*(one.to_pylist() for one in batch.columns), strict=True))
        for number, cells in enumerate(rows, 1):
            yield Row(f"{source.name}, row {number}", columns, cells)


def read_sheet(source: Source) -> Iterator[RawRow]:
    """The first visible sheet, as text."""
    openpyxl = require("openpyxl", "openpyxl", f"reading {source.name}")
    damaged = f"{source.name} is damaged or is not an uncompressed xlsx file"
    with reported_as(damaged), source.whole_file().open("rb") as raw:
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
        with closing(book):
            sheet, *others = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            if others:
                notice_once(f"{source.name} has {len(others) + 1} sheets; reading only the first, {sheet.title!r}")
            sheet.reset_dimensions()  # some writers state too few rows
            for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
                cells = [_as_text(value) for value in row]
                while cells and not cells[-1]:
                    cells.pop()
                yield number, cells


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")
