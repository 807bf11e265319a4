"""What `paddle.save` writes: one pickle of NumPy arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.formats.containers import pickles
from bertjax.formats.containers.pickles import Inert, is_call
from bertjax.formats.containers.stored import leaves, parsing

_ARRAY = "numpy.core.multiarray._reconstruct"  # the name that every NumPy can load
_INTERNAL_NAMES = "StructuredToParameterName@@"
_SLICED = "UnpackBigParamInfor@@"
_DTYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "f2", "f4", "f8"}


def read(path: Path) -> dict[str, np.ndarray]:
    """Return the file's arrays by name, without running its pickle."""
    with parsing(path, "Paddle"), path.open("rb") as file:
        content = pickles.load(file)
        if not isinstance(content, dict):
            tensor = _as_array(content)
            if tensor is None:
                raise BertjaxError(f"{path} holds no state dict; nothing in it was run")
            return {"tensor": tensor}
        content.pop(_INTERNAL_NAMES, None)
        sliced = content.pop(_SLICED, {})
        arrays = {}
        for name, value in leaves(content).items():
            array = _as_array(value)
            if array is not None:
                arrays[name] = array
        for name, slicing in sliced.items():  # protocols 2 and 3 cannot hold a large array in one piece
            pieces = [arrays.pop(piece) for piece in slicing["slices"]]
            arrays[name] = np.concatenate(pieces).reshape(slicing["OriginShape"])
        return arrays


def write(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write a state dict, in float32."""
    float32 = Inert("numpy.dtype", ("f4", False, True), (3, "<", None, None, None, -1, -1, 0))
    empty = Inert("numpy.ndarray"), (0,), "b"
    content = {
        name: Inert(_ARRAY, empty, (1, tensor.shape, float32, False, np.asarray(tensor, "<f4")))
        for name, tensor in tensors.items()
    }
    with path.open("wb") as file:
        pickles.dump(content | {_INTERNAL_NAMES: {name: name for name in tensors}}, file, protocol=4)


def _as_array(value: Any) -> np.ndarray | None:
    """Return the array that a pickled value stands for, or None if it is something else."""
    # Outside a plain state dict, a tensor is `tuple((name, array))` or `eval("data", {"data": array})`.
    if is_call(value, "builtins.tuple", "__builtin__.tuple"):
        value = value.arguments[0]
    if isinstance(value, tuple) and len(value) == 2:
        value = value[1]
    elif is_call(value, "builtins.eval", "__builtin__.eval") and value.arguments[0] == "data":
        value = value.arguments[1]["data"]
    if not is_call(value, _ARRAY, "numpy._core.multiarray._reconstruct"):
        return None
    _version, shape, dtype, is_fortran, data = value.state
    code = dtype.arguments[0]
    byte_order = dtype.state[1]
    if not isinstance(code, str) or code not in _DTYPES or byte_order not in ("<", "|"):
        raise ValueError("it has an array that is not of little-endian numbers")
    if is_call(data, "_codecs.encode"):  # protocol 2 has no bytes
        data = data.arguments[0]
    if isinstance(data, str):
        data = data.encode("latin-1")
    flat = np.frombuffer(data, ml_dtypes.bfloat16 if code == "u2" else code)  # Paddle keeps bfloat16's bits in uint16
    return flat.reshape(shape, order="F" if is_fortran else "C")
