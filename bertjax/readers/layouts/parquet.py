"""The rows of Parquet files."""

import itertools
import json
from collections.abc import Iterator

from bertjax.base.errors import reported_as, require
from bertjax.core.data_config import DataConfig, with_classes
from bertjax.readers.columns import Columns, Row
from bertjax.readers.decoding import RECORD_LIMIT, check_unpacked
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
