"""What every index asks of its vectors."""

from collections.abc import Callable

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import quiet

_TINY = 1e-12
_TEXTS_COMPARED = 8
_SAME_MODEL = 0.05  # bfloat16 moves a unit vector by about 0.01


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector to a length of 1. A vector of zeros stays as it is."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _TINY)


def finite(vectors: np.ndarray) -> np.ndarray:
    """Return the vectors, or refuse the model if any has a NaN or an infinity."""
    if not np.isfinite(vectors).all():
        raise BertjaxError("the model gives NaN or infinite vectors, so its weights are damaged")
    return vectors


def check_same_model(
    path: object, texts: list[str], vectors: np.ndarray, embed: Callable[[list[str]], np.ndarray]
) -> None:
    """Refuse a model that did not build the index. The file holds no model, so a few texts are embedded again."""
    with quiet():  # about texts that were cut, which the user did not just give
        again = unit(embed(texts[:_TEXTS_COMPARED]))
    saved = unit(vectors[:_TEXTS_COMPARED])
    if again.shape != saved.shape or np.linalg.norm(again - saved, axis=1).max(initial=0) > _SAME_MODEL:
        raise BertjaxError(f"{path} was built with another model; load that one, or build the index again")
