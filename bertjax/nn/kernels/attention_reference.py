"""Attention within packed rows, in plain JAX. It runs anywhere and defines what the kernel must compute."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32

from bertjax.nn.dropout import MaskRule, Seed, keeps, mask_words
from bertjax.nn.kernels.relative import Terms
from bertjax.nn.kernels.rotary import Rotary

Tokens = Float[Array, "rows length hidden"]
SequenceIds = Int[Array | np.ndarray, "rows length"]

# Selected, never added: a bias this size can overflow.
HIDDEN_SCORE = -1e30


def dropout_words(
    seed: Seed, rows: int, heads: int, length: int
) -> tuple[Int32[Array, "rows heads length"], Int32[Array, "rows 1 length"]]:
    """Return the dropout words of the queries and of the keys."""
    return mask_words(seed, (rows, heads, length), (rows, 1, length))


def attend(query: Tokens, key: Tokens, value: Tokens, sequence_ids: SequenceIds, **options: Any) -> Tokens:
    """Mix the values by the attention weights. The options are those of `attention_weights`."""
    weights = attention_weights(query, key, sequence_ids, **options)
    v = value.reshape(*value.shape[:2], weights.shape[1], -1)
    return jnp.einsum("rhqk,rkhd->rqhd", weights.astype(v.dtype), v).reshape(query.shape)


def attention_weights(
    query: Tokens,
    key: Tokens,
    sequence_ids: SequenceIds,
    *,
    heads: int,
    rate: float = 0.0,
    seed: Seed | None = None,
    window: int | None = None,
    relative: Rotary | Terms | None = None,
    mask_rule: MaskRule = keeps,
) -> Float[Array, "rows heads length length"]:
    """Return the weights, after dropout.

    Each token attends to those with its sequence id, at most `window` places away. Padding attends to padding, so no
    softmax is empty.
    """
    rows, length, hidden = query.shape
    if isinstance(relative, Rotary):
        query = relative.turn(query)
        key = relative.turn(key)
    q, k = (x.reshape(rows, length, heads, -1) for x in (query, key))
    scores = jnp.einsum("rqhd,rkhd->rhqk", q, k, preferred_element_type=jnp.float32) * (hidden // heads) ** -0.5
    visible = sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :]
    if window is not None:
        visible &= abs(jnp.arange(length)[:, None] - jnp.arange(length)) <= window
    if isinstance(relative, Terms):
        scores += relative.scores(query, key, heads)
    weights = jax.nn.softmax(jnp.where(visible, scores, HIDDEN_SCORE))
    if seed is None or not rate:
        return weights
    query_words, key_words = dropout_words(seed, rows, heads, length)
    keep = mask_rule(query_words[..., :, None], key_words[..., None, :], rate)
    return jnp.where(keep, weights * (1 / (1 - rate)), 0)
