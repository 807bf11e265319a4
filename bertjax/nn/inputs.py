"""Check padded arrays, as Transformers takes them, and turn them into a `Batch`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Array, Batch
from bertjax.core.model_config import ModelConfig

PADDED_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")


def as_batch(
    config: ModelConfig,
    input_ids: Array | Batch = None,
    attention_mask: Array = None,
    token_type_ids: Array = None,
    position_ids: Array = None,
    inputs_embeds: Array = None,
    *,
    ranks: tuple[int, ...] = (2,),
) -> tuple[Batch, dict[str, Array]]:
    """Return the checked batch, and whichever of `position_ids` and `inputs_embeds` take the place of its own ids."""
    if isinstance(input_ids, Batch):
        if attention_mask is not None or token_type_ids is not None:
            raise BertjaxError("a Batch has its own attention_mask and token_type_ids")
        batch = _checked(config, input_ids)
    elif (input_ids is None) == (inputs_embeds is None):
        raise BertjaxError("give either input_ids or inputs_embeds")
    elif input_ids is None:
        ids = np.zeros(_as_array("inputs_embeds", inputs_embeds).shape[:-1], np.int32)
        batch = _padded(config, "inputs_embeds", ids, attention_mask, token_type_ids, ranks)
    else:
        batch = _padded(config, "input_ids", _as_array("input_ids", input_ids), attention_mask, token_type_ids, ranks)

    replacements = {}
    if position_ids is not None:
        replacements["position_ids"] = _position_ids(config, _as_array("position_ids", position_ids), batch)
    if inputs_embeds is not None:
        replacements["inputs_embeds"] = _inputs_embeds(config, _as_array("inputs_embeds", inputs_embeds), batch)
    return batch, replacements


def _padded(config: ModelConfig, name: str, ids: Array, mask: Array, types: Array, ranks: tuple[int, ...]) -> Batch:
    """Make a batch with one sequence a row. Without the rows axis, as under `vmap`, the batch has none either."""
    if ids.ndim not in ranks or 0 in ids.shape:
        raise BertjaxError(f"{name} must have the shape [rows, length], not {list(ids.shape)}")
    if ids.shape[-1] > config.max_positions:
        raise BertjaxError(f"{name} has {ids.shape[-1]} tokens a row; the model takes {config.max_positions}")
    mask = np.ones(ids.shape, np.int32) if mask is None else _as_array("attention_mask", mask)
    types = np.zeros(ids.shape, np.int32) if types is None else _as_array("token_type_ids", types)
    for other, array in ("attention_mask", mask), ("token_type_ids", types):
        if array.shape != ids.shape:
            raise BertjaxError(f"{other} has the shape {list(array.shape)}, and {name} {list(ids.shape)}")
    _check_ids(name, ids, config.vocab_size)
    _check_ids("token_type_ids", types, config.type_vocab_size or 2)
    if not isinstance(mask, jax.core.Tracer) and not np.isin(mask, (0, 1)).all():
        raise BertjaxError("attention_mask must hold only 0 and 1")
    positions = np.broadcast_to(np.arange(ids.shape[-1], dtype=np.int32), ids.shape)
    starts = np.zeros(ids.shape[:-1], np.int32)
    return Batch(ids.astype(np.int32), types.astype(np.int32), positions, mask.astype(np.int32), starts)


def _checked(config: ModelConfig, batch: Batch) -> Batch:
    _check_ids("token_ids", batch.token_ids, config.vocab_size)
    _check_ids("type_ids", batch.type_ids, config.type_vocab_size or 2)
    _check_ids("positions", batch.positions, config.max_positions)
    return batch


def _position_ids(config: ModelConfig, ids: Array, batch: Batch) -> Array:
    """Check the caller's positions. One row may stand for all. RoBERTa's padding id has the one before the first."""
    shape = batch.token_ids.shape
    first = config.position_offset
    if ids.shape not in (shape, shape[-1:], (1, shape[-1])):
        raise BertjaxError(f"position_ids has the shape {list(ids.shape)}, and the tokens {list(shape)}")
    is_traced = any(isinstance(array, jax.core.Tracer) for array in (ids, batch.sequence_ids))
    where = jnp.where if is_traced else np.where
    ids = where(batch.sequence_ids > 0, ids, first)
    _check_ids("position_ids", ids, first + config.max_positions, max(first - 1, 0))
    return ids


def _inputs_embeds(config: ModelConfig, vectors: Array, batch: Batch) -> Array:
    """Check the vectors that stand in for the words' embeddings."""
    if vectors.shape != (*batch.token_ids.shape, config.table_width) or not jnp.issubdtype(vectors.dtype, jnp.floating):
        given = f"{vectors.dtype} of the shape {list(vectors.shape)}"
        raise BertjaxError(f"inputs_embeds must be floats, {config.table_width} for each token, not {given}")
    return vectors


def _as_array(name: str, values: Any) -> Array:
    if isinstance(values, jax.Array):
        return values
    try:
        return np.asarray(values)
    except ValueError:
        raise BertjaxError(f"the rows of {name} differ in length; pad them and pass attention_mask") from None


def _check_ids(name: str, ids: Array, limit: int, first: int = 0) -> None:
    """Check ids whenever their values are known, since XLA's gathers never raise."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise BertjaxError(f"{name} must be integers, not {ids.dtype}")
    if isinstance(ids, jax.core.Tracer):
        return
    values = np.asarray(ids)
    outside = values[(values < first) | (values >= limit)]
    if outside.size:
        raise BertjaxError(f"{name} holds {outside[0]}, outside this model's range of {first} to {limit - 1}")
