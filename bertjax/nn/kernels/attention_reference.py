"""Attention within packed rows, in plain JAX. It runs anywhere and defines what the kernel must compute."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int32

from bertjax.nn.dropout import MaskRule, Seed, keeps, mask_words

Tokens = Float[Array, "rows length hidden"]

# Selected, never added: a bias this size can overflow.
HIDDEN_SCORE = -1e30


def dropout_words(
    seed: Seed, rows: int, heads: int, length: int
) -> tuple[Int32[Array, "rows heads length"], Int32[Array, "rows 1 length"]]:
    """The words of the queries and of the keys."""
    return mask_words(seed, (rows, heads, length), (rows, 1, length))


def attend(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    sequence_ids: Int[Array, "rows length"],
    *,
    heads: int,
    rate: float = 0.0,
    seed: Seed | None = None,
    mask_rule: MaskRule = keeps,
) -> Tokens:
    """Each token attends to those with its sequence id. Padding attends to padding, so no softmax is empty."""
    rows, length, hidden = query.shape
    q, k, v = (x.reshape(rows, length, heads, -1) for x in (query, key, value))
    scores = jnp.einsum("rqhd,rkhd->rhqk", q, k, preferred_element_type=jnp.float32) * (hidden // heads) ** -0.5
    visible = sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :]
    weights = jax.nn.softmax(jnp.where(visible, scores, HIDDEN_SCORE))
    if seed is not None and rate:
        queries, keys = dropout_words(seed, rows, heads, length)
        weights = jnp.where(mask_rule(queries[..., :, None], keys[..., None, :], rate), weights * (1 / (1 - rate)), 0)
    return jnp.einsum("rhqk,rkhd->rqhd", weights.astype(v.dtype), v).reshape(query.shape)
