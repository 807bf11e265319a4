"""Attention within packed rows as a Pallas TPU kernel, forward and backward, with dropout.

BERT's rows are short, so a head's whole score matrix fits in VMEM: there is no online softmax, and scores never
reach HBM. Blocks come straight from `[rows, length, hidden]`, 128 lanes (two 64-wide heads) at a time.

Scores are held as `[keys, queries]`. The softmax then reduces over sublanes, which is elementwise work, its
statistics are compact lane vectors, and a head's values are whole sublanes of a transposed tile.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from bertjax.nn.dropout import Seed, keeps
from bertjax.nn.kernels.attention_reference import HIDDEN_SCORE, Tokens, dropout_words

LANES = 128
MAX_LENGTH = 512
# Scores that one grid step works through: enough to hide the step's overhead, few enough to unroll.
_SCORES_PER_STEP = 2 * 512 * 512

Ref = Any


class _Static(NamedTuple):
    head_size: int
    rate: float
    interpret: bool

    @property
    def exponent_scale(self) -> float:
        """Turns a raw score into the argument of `exp2`, which is what the chip computes."""
        return math.log2(math.e) / math.sqrt(self.head_size)


def obstacle(length: int, hidden: int, heads: int) -> str | None:
    """Why the kernel cannot take this shape, or None if it can."""
    if length % LANES or length > MAX_LENGTH:
        return f"the row length {length} is not a multiple of {LANES} up to {MAX_LENGTH}"
    if hidden % LANES:
        return f"the hidden size {hidden} is not a multiple of {LANES}"
    if hidden // heads not in (32, 64, 128):
        return f"the head size {hidden // heads} is not 32, 64 or 128"
    return None


def attend(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    sequence_ids: Int[Array, "rows length"],
    *,
    heads: int,
    rate: float = 0.0,
    seed: Seed | None = None,
    interpret: bool = False,
) -> Tokens:
    """`attention_reference.attend`, down to the dropout mask."""
    rows, length, hidden = query.shape
    static = _Static(hidden // heads, 0.0 if seed is None else rate, interpret)
    query_words, key_words = dropout_words(jnp.uint32(0) if seed is None else seed, rows, heads, length)
    return _attend(static, (sequence_ids[:, None].astype(jnp.int32), key_words, query_words), query, key, value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(static: _Static, masks: tuple[Array, ...], query: Tokens, key: Tokens, value: Tokens) -> Tokens:
    return _forward(static, masks, query, key, value)[0]


def _forward(static: _Static, masks: tuple[Array, ...], *qkv: Tokens) -> tuple[Tokens, Any]:
    statistics = jax.ShapeDtypeStruct(masks[-1].shape, jnp.float32)
    out, log_sums = _launch(_forward_kernel, static, masks, qkv, [qkv[0], statistics], [], "attention_forward")
    return out, (masks, qkv, out, log_sums)


def _backward(static: _Static, saved: Any, out_grad: Tokens) -> tuple[Any, ...]:
    masks, qkv, out, log_sums = saved
    return None, *_launch(_backward_kernel, static, masks, [*qkv, out, out_grad], qkv, [log_sums], "attention_backward")


_attend.defvjp(_forward, _backward)


def _launch(
    kernel: Callable[..., None],
    static: _Static,
    masks: Sequence[Array],
    tokens: Sequence[Tokens],
    results: Sequence[Any],
    statistics: Sequence[Array],
    name: str,
) -> list[Array]:
    rows, length, hidden = tokens[0].shape
    tiles, scores_per_tile = hidden // LANES, LANES // static.head_size * length**2
    fitting = [n for n in range(2, tiles + 1) if tiles % n == 0 and n * scores_per_tile <= _SCORES_PER_STEP]
    width = LANES * max(fitting, default=1)
    groups, group_heads = hidden // width, width // static.head_size
    per_row = pl.BlockSpec((None, 1, length), lambda row, group: (row, 0, 0))
    per_token = pl.BlockSpec((None, length, width), lambda row, group: (row, 0, group))
    per_head = pl.BlockSpec((None, None, group_heads, length), lambda row, group: (row, group, 0, 0))
    grouped = (rows, groups, group_heads, length)
    sequence_ids, key_words, query_words = masks
    by_head = [x.reshape(grouped) for x in (query_words, *statistics)]
    is_tokens = [x.shape == tokens[0].shape for x in results]
    outs = pl.pallas_call(
        functools.partial(kernel, static),
        grid=(rows, groups),
        in_specs=[per_row, per_row] + [per_head] * len(by_head) + [per_token] * len(tokens),
        out_specs=[per_token if t else per_head for t in is_tokens],
        out_shape=[jax.ShapeDtypeStruct(x.shape if t else grouped, x.dtype) for x, t in zip(results, is_tokens)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=static.interpret,
        name=name,
    )(sequence_ids, key_words, *by_head, *tokens)
    return outs


def _forward_kernel(static: _Static, ids: Ref, key_words: Ref, query_words: Ref, q: Ref, k: Ref, v: Ref, out: Ref, log_sums: Ref) -> None:
    visible, key_columns = _down_keys(ids[...]) == ids[...], _down_keys(key_words[...])
    for lanes, heads in _tiles(q, static):
        q_t, v_t = q[:, lanes].T, v[:, lanes].T
        outs = []
        for head, part in heads:
            scores = jnp.where(visible, _dot(k[:, lanes], _only(q_t, part)), HIDDEN_SCORE)
            peak = scores.max(0, keepdims=True)
            weights = jnp.exp2((scores - peak) * static.exponent_scale)
            total = weights.sum(0, keepdims=True)
            log_sums[head, :] = peak * static.exponent_scale + jnp.log2(total)
            if static.rate:
                weights = jnp.where(keeps(query_words[head, :], key_columns, static.rate), weights, 0)
            outs.append(_dot(v_t[part], weights.astype(v.dtype)) * (1 / (total * (1 - static.rate))))
        out[:, lanes] = jnp.concatenate(outs).astype(out.dtype).T


def _backward_kernel(static: _Static, ids: Ref, key_words: Ref, query_words: Ref, log_sums: Ref, q, k, v, out, out_grad, q_grad, k_grad, v_grad) -> None:
    visible, key_columns = _down_keys(ids[...]) == ids[...], _down_keys(key_words[...])
    boost = 1 / (1 - static.rate)
    scale = boost / math.sqrt(static.head_size)
    for lanes, heads in _tiles(q, static):
        q_t, k_t, grad_t = q[:, lanes].T, k[:, lanes].T, out_grad[:, lanes].T
        overlap = grad_t.astype(jnp.float32) * out[:, lanes].T.astype(jnp.float32)
        dq, dk, dv = [], [], []
        for head, part in heads:
            scores = _dot(k[:, lanes], _only(q_t, part))
            weights = jnp.where(visible, jnp.exp2(scores * static.exponent_scale - log_sums[head, :]), 0)
            weight_grads = _dot(v[:, lanes], _only(grad_t, part))
            kept = weights
            if static.rate:
                keep = keeps(query_words[head, :], key_columns, static.rate)
                kept, weight_grads = jnp.where(keep, weights, 0), jnp.where(keep, weight_grads, 0)
            mean_grad = overlap[part].sum(0, keepdims=True) * (1 - static.rate)
            score_grads = (weights * (weight_grads - mean_grad)).astype(q.dtype)
            dq.append(_dot(k_t[part], score_grads) * scale)
            dk.append(_dot(q_t[part], score_grads, transposed=True) * scale)
            dv.append(_dot(grad_t[part], kept.astype(q.dtype), transposed=True) * boost)
        for ref, parts in (q_grad, dq), (k_grad, dk), (v_grad, dv):
            ref[:, lanes] = jnp.concatenate(parts).astype(ref.dtype).T


def _tiles(block: Ref, static: _Static) -> Iterator[tuple[slice, list[tuple[slice, slice]]]]:
    size = static.head_size
    for first in range(0, block.shape[1], LANES):
        yield slice(first, first + LANES), [
            (slice((first + at) // size, (first + at) // size + 1), slice(at, at + size)) for at in range(0, LANES, size)
        ]


def _down_keys(vector: Array) -> Array:
    length = vector.shape[1]
    return jnp.concatenate([jnp.broadcast_to(vector, (LANES, length)).T] * (length // LANES), axis=1)


def _only(tile: Array, part: slice) -> Array:
    pieces = jnp.zeros_like(tile[: part.start]) if part.start else None, tile[part], jnp.zeros_like(tile[part.stop :]) if part.stop < LANES else None
    return jnp.concatenate([p for p in pieces if p is not None])


def _dot(left: Array, right: Array, transposed: bool = False) -> Array:
    precision = "highest" if left.dtype == jnp.float32 else "default"
    return jax.lax.dot_general(left, right, (((1,), (int(transposed),)), ((), ())), precision, jnp.float32)
