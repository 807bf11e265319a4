"""The safetensors container."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from bertjax.core.errors import BertjaxError
from bertjax.core.files import file_errors

_LFS_POINTER = b"version https://git-lfs"


def read(path: Path) -> dict[str, np.ndarray]:
    with file_errors("read", path), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise BertjaxError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in that folder")
        try:
            with safe_open(path, framework="numpy") as tensors:
                return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
        except (SafetensorError, TypeError, AttributeError) as error:  # the last two: a dtype that NumPy lacks
            raise BertjaxError(f"{path} is cut short or is not a safetensors file ({error})") from None


def write(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    try:
        # safetensors writes raw memory, which would scramble a transposed view.
        save_file({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file private, whatever the umask
