"""Vectors in fewer bits. Each is quantized by itself, so shards, hosts and queries need no shared calibration."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bertjax.base.errors import BertjaxError, reported_as, suggest

PRECISIONS = ("float32", "float16", "int8", "binary")


class Quantized(NamedTuple):
    """Vectors in a stored precision."""

    vectors: np.ndarray
    scales: np.ndarray | None = None
    """For int8, what each vector is multiplied by to give the original."""


def quantize(vectors: ArrayLike, precision: str) -> Quantized:
    """Return vectors as `bertjax embed --precision` stores them, so that queries can be treated like the corpus.

    Args:
        vectors: `[..., width]`.
        precision: "float32" or "float16". "int8" is `round(vector / scale)`, where a vector's scale is its largest
            magnitude over 127. "binary" is `np.packbits(vector > 0)`.

    Returns:
        `vectors`, and `scales`, which is None except for int8.

    Examples:
        >>> vectors, scales = bertjax.quantize([[0.5, -254.0, 100.0]], "int8")
        >>> vectors.tolist(), scales.tolist()
        ([[0, -127, 50]], [2.0])
    """
    if precision not in PRECISIONS:
        raise BertjaxError(f"there is no precision {precision!r}; {suggest(str(precision), PRECISIONS)}")
    with reported_as("vectors must be an array of numbers"):
        values = np.asarray(vectors, np.float32)
    if not values.ndim or not values.shape[-1]:
        raise BertjaxError(f"vectors must have the shape [..., width], not {list(values.shape)}")
    if precision == "float32":
        return Quantized(values)
    largest = np.abs(values).max(-1)
    if precision == "float16":
        if (largest > np.finfo(np.float16).max).any():
            raise BertjaxError("a vector is too large for float16; set embed.normalize=true, or keep float32")
        return Quantized(values.astype(np.float16))
    if not np.isfinite(largest).all():
        raise BertjaxError(f"a vector has a NaN or an infinity, which {precision} cannot hold")
    if precision == "binary":
        return Quantized(np.packbits(values > 0, axis=-1))
    scales = largest / np.float32(127)
    divisors = np.where(scales, scales, 1)  # a vector of zeros has a scale of 0
    return Quantized(np.rint(values / divisors[..., None]).astype(np.int8), scales)
