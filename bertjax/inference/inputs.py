"""Padded arrays, as Transformers takes them, to a `Batch`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Array, Batch
from bertjax.core.model_config import ModelConfig


def padded_batch(
    config: ModelConfig,
    input_ids: Array,
    attention_mask: Array = None,
    token_type_ids: Array = None,
    *,
    has_choices: bool = False,
) -> Batch:
    """One sequence a row. Without the rows axis, as under `vmap`, the batch has none either."""
    ids = _as_array("input_ids", input_ids)
    if not 1 <= ids.ndim <= 2 + has_choices or 0 in ids.shape:
        raise BertjaxError(f"input_ids must have the shape [rows, length], not {list(ids.shape)}")
    if ids.shape[-1] > config.max_positions:
        raise BertjaxError(f"input_ids has {ids.shape[-1]} tokens a row; the model takes {config.max_positions}")
    mask = np.ones(ids.shape, np.int32) if attention_mask is None else _as_array("attention_mask", attention_mask)
    types = np.zeros(ids.shape, np.int32) if token_type_ids is None else _as_array("token_type_ids", token_type_ids)
    for name, array in ("attention_mask", mask), ("token_type_ids", types):
        if array.shape != ids.shape:
            raise BertjaxError(f"{name} has the shape {list(array.shape)}, and input_ids {list(ids.shape)}")
    _check_ids("input_ids", ids, config.vocab_size)
    _check_ids("token_type_ids", types, config.type_vocab_size or 2)
    if not isinstance(mask, jax.core.Tracer) and not np.isin(mask, (0, 1)).all():
        raise BertjaxError("attention_mask must hold only 0 and 1")
    positions = np.broadcast_to(np.arange(ids.shape[-1], dtype=np.int32), ids.shape)
    starts = np.zeros(ids.shape[:-1], np.int32)
    return Batch(ids.astype(np.int32), types.astype(np.int32), positions, mask.astype(np.int32), starts)


def check_batch(config: ModelConfig, batch: Batch) -> None:
    _check_ids("token_ids", batch.token_ids, config.vocab_size)
    _check_ids("type_ids", batch.type_ids, config.type_vocab_size or 2)
    _check_ids("positions", batch.positions, config.max_positions)


def _as_array(name: str, values: Any) -> Array:
    try:
        return values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError:
        raise BertjaxError(f"the rows of {name} differ in length; pad them and pass attention_mask") from None


def _check_ids(name: str, ids: Array, limit: int) -> None:
    """XLA's gathers never raise, so ids are checked here whenever their values are known."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise BertjaxError(f"{name} must be integers, not {ids.dtype}")
    if not isinstance(ids, jax.core.Tracer):
        values = np.asarray(ids)
        if (wrong := values[(values < 0) | (values >= limit)]).size:
            raise BertjaxError(f"{name} holds {wrong[0]}, outside this model's range of 0 to {limit - 1}")
