"""Read the rows of Parquet files."""

import json
from collections.abc import Iterator
from typing import Any

from bertjax.base.errors import reported_as, require
from bertjax.core.data_config import DataConfig, with_classes
from bertjax.readers.columns import Columns, Row
from bertjax.readers.decoding import RECORD_LIMIT, check_unpacked
from bertjax.readers.sources import Source


def read_parquet(source: Source, data: DataConfig) -> Iterator[Row]:
    """Yield the rows in order, a few at a time, with the names of any `datasets` ClassLabel."""
    parquet = require("pyarrow.parquet", "pyarrow", f"reading {source.name}")
    # Without a buffer size, pyarrow reads a whole row group at once, and one group may be the whole file.
    options = {"buffer_size": 1 << 20, "pre_buffer": False}
    with reported_as(f"{source.name} is damaged"), parquet.ParquetFile(source.whole_file(), **options) as file:
        packed = source.path.stat().st_size
        largest = _largest_row_group(file)
        check_unpacked(source.name, largest, packed, is_streamed=False)
        # Each row may repeat one value that is as large as its group.
        batch_size = min((100 * packed + 4 * RECORD_LIMIT) // largest, 256)
        columns = Columns(file.schema_arrow.names, data)
        features = _features(file)

        unpacked = 0
        number = 0
        for batch in file.iter_batches(batch_size, use_threads=False):
            unpacked += batch.nbytes
            check_unpacked(source.name, unpacked, packed, is_streamed=True)
            for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                if features:
                    cells = tuple(map(with_classes, cells, map(features.get, columns.names)))
                number += 1
                yield Row(f"{source.name}, row {number}", columns, cells)


def _largest_row_group(file: Any) -> int:
    """Return the bytes that the largest row group states that it unpacks to."""
    largest = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        largest = max(largest, sum(chunk.total_uncompressed_size + 4 * chunk.num_values for chunk in chunks))
    return largest


def _features(file: Any) -> dict[str, Any]:
    """Return what `datasets` has recorded about each column, if it wrote the file."""
    metadata = file.schema_arrow.metadata or {}
    described = json.loads(metadata.get(b"huggingface", "{}"))
    return described.get("info", {}).get("features") or {}
