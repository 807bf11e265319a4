"""A `.npy` file written block by block."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bertjax.base.files import staged


def write_vectors(path: Path, blocks: Iterable[np.ndarray], width: int, dtype: np.dtype) -> int:
    """Write `[count, width]`, whole or not at all, and return the count."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": (0, width)}
    count = 0
    with staged(path) as draft, draft.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            file.write(block.astype(dtype).tobytes())
            count += len(block)
        file.seek(0)  # NumPy pads the header so that the first axis can grow in place
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, width)})
    return count
