"""The safetensors container."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from bertjax.base.files import check_header_size
from bertjax.formats.containers.stored import parsing


def read(path: Path) -> dict[str, np.ndarray]:
    """Return the file's arrays by name."""
    with parsing(path, "safetensors", SafetensorError):
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
        if header_size > path.stat().st_size:
            raise ValueError("its header runs past its end")
        check_header_size(path, header_size)
        with safe_open(path, framework="numpy") as tensors:
            return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    """Write the arrays to a file that is as readable as its folder."""
    try:
        # safetensors writes raw memory, which would scramble a transposed view.
        save_file({name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file private, whatever the umask
