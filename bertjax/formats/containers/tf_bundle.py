"""TensorFlow's tensor bundle: `PREFIX.index` says where each tensor lies in `PREFIX.data-00000-of-00001`."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.formats.containers import leveldb, wire
from bertjax.formats.containers.stored import Stored, parsing
from bertjax.formats.containers.wire import field, last

# The field numbers of BundleHeaderProto, BundleEntryProto and TensorShapeProto.
_SHARDS = 1
_ENDIANNESS = 2
_VERSION = 3
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)
_DIMENSION = 2
_EXTENT = 1

_FLOAT32 = 1
_DTYPES = {_FLOAT32: "<f4", 2: "<f8", 3: "<i4", 9: "<i8", 14: np.dtype(ml_dtypes.bfloat16), 19: "<f2"}


def read(prefix: Path) -> dict[str, Stored]:
    """Return the checkpoint's tensors by name, to be read on demand."""
    index = _index_file(prefix)
    if not index.exists():
        raise BertjaxError(f"{index} is missing, and the checkpoint's data cannot be read without it")
    entries = leveldb.read(index)
    with parsing(index, "TensorFlow index"):
        header = wire.parse(entries.pop(b""))
        count = last(header[_SHARDS])
        if last(header[_ENDIANNESS]) or count > 99999:
            raise ValueError("it is big-endian, or has too many shards")
        shards = [_data_file(prefix, shard, count) for shard in range(count)]
        absent = [shard.name for shard in shards if not shard.exists()]
        if absent:
            raise BertjaxError(f"{index} lists {len(entries)} tensors, but their data is missing: {some(absent)}")
        if any(key.startswith(b"\0") for key in entries):
            raise BertjaxError(f"{index} has partitioned variables, which are not supported")
        return {key.decode(): _locate(key.decode(), entry, shards) for key, entry in entries.items()}


def write(prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write the tensors in float32, as an index and one data file."""
    entries = {b"": field(_SHARDS, 1) + field(_VERSION, field(1, 1))}
    with _data_file(prefix, 0, 1).open("wb") as file:
        for name, tensor in sorted(tensors.items()):
            data = np.ascontiguousarray(tensor, "<f4").tobytes()
            shape = b"".join(field(_DIMENSION, field(_EXTENT, extent)) for extent in tensor.shape)
            fields = [
                field(_DTYPE, _FLOAT32),
                field(_SHAPE, shape),
                field(_OFFSET, file.tell()),
                field(_SIZE, len(data)),
                wire.fixed32(_CHECKSUM, leveldb.checksum(data)),
            ]
            entries[name.encode()] = b"".join(fields)
            file.write(data)
    leveldb.write(_index_file(prefix), entries)


def _locate(name: str, message: bytes, shards: list[Path]) -> Stored:
    """Return the tensor that an entry of the index describes."""
    entry = wire.parse(message)
    dimensions = wire.parse(last(entry[_SHAPE], b""))[_DIMENSION]
    shape = tuple(last(wire.parse(dimension)[_EXTENT]) for dimension in dimensions)
    path = shards[last(entry[_SHARD])]
    offset = last(entry[_OFFSET])
    size = last(entry[_SIZE])
    if offset + size > path.stat().st_size:
        with parsing(path, "TensorFlow data"):
            raise EOFError(f"{name} ends at byte {offset + size:,}")

    def load() -> np.ndarray:
        with parsing(path, "TensorFlow data"), path.open("rb") as file:
            file.seek(offset)
            data = file.read(size)
            dtype = last(entry[_DTYPE])
            if dtype not in _DTYPES:
                raise BertjaxError(f"{name} has the TensorFlow dtype {dtype}, which is not supported")
            if leveldb.checksum(data) != last(entry[_CHECKSUM]):
                raise ValueError(f"{name} fails its checksum")
            return np.frombuffer(data, _DTYPES[dtype]).reshape(shape)

    return Stored(shape, load)


def _index_file(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name}.index")


def _data_file(prefix: Path, shard: int, count: int) -> Path:
    return prefix.with_name(f"{prefix.name}.data-{shard:05d}-of-{count:05d}")
