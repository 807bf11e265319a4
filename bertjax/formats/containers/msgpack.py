"""Flax's serialisation: nested MessagePack maps whose arrays are an extension type."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgpack
import numpy as np

from bertjax.formats.containers.stored import leaves, parsing

_ARRAY = 1
_SCALAR = 3


def read(path: Path) -> dict[str, np.ndarray]:
    """Return the file's arrays by their dotted names."""
    with parsing(path, "Flax msgpack", msgpack.UnpackException):
        tree = msgpack.unpackb(path.read_bytes(), ext_hook=_as_array, object_hook=_join_chunks)
        return {name: value for name, value in leaves(tree).items() if isinstance(value, np.ndarray)}


def _as_array(code: int, payload: bytes) -> np.ndarray | None:
    if code not in (_ARRAY, _SCALAR):
        return None
    shape, dtype, data = msgpack.unpackb(payload)
    if not dtype.isalnum():
        raise ValueError("an array has no plain dtype")
    return np.frombuffer(data, dtype).reshape(shape)


def _join_chunks(branch: dict[str, Any]) -> Any:
    """Join the pieces into which Flax splits an array of over a gibibyte."""
    if "__msgpack_chunked_array__" not in branch:
        return branch
    return np.concatenate(list(branch["chunks"].values())).reshape(list(branch["shape"].values()))
