"""Attention within packed rows as a Pallas TPU kernel, forward and backward, with dropout.

BERT's rows are short, so a head's whole score matrix fits in VMEM: there is no online softmax, and scores never
reach HBM. Blocks come straight from `[rows, length, hidden]`, 128 lanes (two 64-wide heads) at a time.

Scores are held as `[keys, queries]`. The softmax then reduces over sublanes, which is elementwise work, its
statistics are compact lane vectors, and a head's values are whole sublanes of a transposed tile.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from bertjax.nn.dropout import MaskRule, Seed, keeps
from bertjax.nn.kernels.attention_reference import HIDDEN_SCORE, SequenceIds, Tokens, dropout_words

LANES = 128
MAX_LENGTH = 512
# Scores that one grid step works through: enough to hide the step's overhead, few enough to unroll.
SCORES_PER_STEP = 2 * 512 * 512

Ref = Any


class Static(NamedTuple):
    head_size: int
    rate: float
    mask_rule: MaskRule
    interpret: bool

    @property
    def exponent_scale(self) -> float:
        """Turns a raw score into the argument of `exp2`, which is what the chip computes."""
        return math.log2(math.e) / math.sqrt(self.head_size)


class Masks(NamedTuple):
    sequence_ids: Ref
    key_words: Ref
    query_words: Ref


def obstacle(length: int, hidden: int, heads: int) -> str | None:
    """Why the kernel cannot take this shape, or None if it can."""
    if length % LANES or length > MAX_LENGTH:
        return f"the row length {length} is not a multiple of {LANES} up to {MAX_LENGTH}"
    return width_obstacle(hidden, heads)


def width_obstacle(hidden: int, heads: int) -> str | None:
    """Why the heads do not fill whole tiles, or None if they do."""
    if hidden % LANES:
        return f"the hidden size {hidden} is not a multiple of {LANES}"
    if hidden // heads not in (32, 64, 128):
        return f"the head size {hidden // heads} is not 32, 64 or 128"
    return None


def attend(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    sequence_ids: SequenceIds,
    *,
    heads: int,
    rate: float = 0.0,
    seed: Seed | None = None,
    mask_rule: MaskRule = keeps,
    interpret: bool = False,
) -> Tokens:
    """`attention_reference.attend`, down to the dropout mask."""
    rows, length, hidden = query.shape
    static = Static(hidden // heads, 0.0 if seed is None else rate, mask_rule, interpret)
    query_words, key_words = dropout_words(jnp.uint32(0) if seed is None else seed, rows, heads, length)
    query_words = query_words.reshape(rows, -1, _block_width(query, static) // static.head_size, length)
    return _attend(static, Masks(sequence_ids[:, None].astype(jnp.int32), key_words, query_words), (query, key, value))


def trace_alone(device: jax.Device, passes: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A kernel's passes for arguments of these shapes, ready to lower for a device that need not be attached."""
    mesh, whole = Mesh(np.array([device]), ("chip",)), PartitionSpec()
    sharding = NamedSharding(mesh, whole)
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    on_chip = jax.jit(jax.shard_map(passes, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))
    return on_chip.trace(*placed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(static: Static, masks: Masks, qkv: tuple[Tokens, ...]) -> Tokens:
    return _forward(static, masks, qkv)[0]


def _forward(static: Static, masks: Masks, qkv: tuple[Tokens, ...]) -> tuple[Tokens, Any]:
    results = qkv[0], jax.ShapeDtypeStruct(masks.query_words.shape, jnp.float32)
    out, log_sums = _launch(_attention_forward, static, (masks, qkv), results)
    return out, (masks, qkv, out, log_sums)


def _backward(static: Static, saved: Any, out_grad: Tokens) -> tuple[None, tuple[Tokens, ...]]:
    return None, _launch(_attention_backward, static, (*saved, out_grad), results=saved[1])


_attend.defvjp(_forward, _backward)


def _block_width(tokens: Tokens, static: Static) -> int:
    _, length, hidden = tokens.shape
    tiles, scores_per_tile = hidden // LANES, LANES // static.head_size * length**2
    fitting = (n for n in range(1, tiles + 1) if tiles % n == 0 and n * scores_per_tile <= SCORES_PER_STEP)
    return LANES * max(fitting, default=1)


def _launch(kernel: Callable[..., None], static: Static, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> Any:
    """Run `kernel` on each row and group of heads, for arrays shaped like `results`."""
    rows, length, hidden = results[0].shape
    width = _block_width(results[0], static)

    def block(array: Array) -> pl.BlockSpec:
        if array.ndim == 4:  # [rows, groups, heads, length]
            return pl.BlockSpec((None, None, *array.shape[2:]), lambda row, group: (row, group, 0, 0))
        if array.shape[1] == 1:  # [rows, 1, length]
            return pl.BlockSpec((None, 1, length), lambda row, group: (row, 0, 0))
        return pl.BlockSpec((None, length, width), lambda row, group: (row, 0, group))

    return pl.pallas_call(
        functools.partial(kernel, static),
        grid=(rows, hidden // width),
        in_specs=jax.tree.map(block, inputs),
        out_specs=jax.tree.map(block, results),
        out_shape=tuple(jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=static.interpret,
        name=kernel.__name__.lstrip("_"),
    )(*inputs)


def _attention_forward(static: Static, masks: Masks, qkv: tuple[Ref, ...], out: Ref, log_sums: Ref) -> None:
    visible, keep_mask = _read_masks(masks, static)
    for lanes, heads in head_tiles(out, static):
        q, k, v = (ref[:, lanes] for ref in qkv)
        q_t, v_t, mixed = q.T, v.T, []
        for head, part in heads:
            scores = jnp.where(visible, dot(k, _only(q_t, part)), HIDDEN_SCORE)
            peak = scores.max(0, keepdims=True)
            weights = jnp.exp2((scores - peak) * static.exponent_scale)
            total = weights.sum(0, keepdims=True)
            log_sums[head, :] = peak * static.exponent_scale + jnp.log2(total)
            kept = jnp.where(keep_mask(head), weights, 0) if static.rate else weights
            # Dividing after the matmul touches `head_size` numbers a query, not `length`.
            mixed.append(dot(v_t[part], kept.astype(v.dtype)) * (1 / (total * (1 - static.rate))))
        out[:, lanes] = jnp.concatenate(mixed).astype(out.dtype).T


def _attention_backward(
    static: Static, masks: Masks, qkv: tuple[Ref, ...], out: Ref, log_sums: Ref, out_grad: Ref, *qkv_grads: Ref
) -> None:
    visible, keep_mask = _read_masks(masks, static)
    boost = 1 / (1 - static.rate)  # dropout's, applied to the small results
    scale = boost / math.sqrt(static.head_size)
    for lanes, heads in head_tiles(out, static):
        q, k, v = (ref[:, lanes] for ref in qkv)
        q_t, k_t, grad_t = q.T, k.T, out_grad[:, lanes].T
        # The softmax gradient needs each query's weighted mean of `weight_grads`, which is `out . out_grad`.
        products = grad_t.astype(jnp.float32) * out[:, lanes].T.astype(jnp.float32)
        q_grads, k_grads, v_grads = [], [], []
        for head, part in heads:
            exponents = dot(k, _only(q_t, part)) * static.exponent_scale - log_sums[head, :]
            kept = weights = jnp.where(visible, jnp.exp2(exponents), 0)
            weight_grads = dot(v, _only(grad_t, part))
            if static.rate:
                keep = keep_mask(head)
                kept, weight_grads = jnp.where(keep, weights, 0), jnp.where(keep, weight_grads, 0)
            mean = products[part].sum(0, keepdims=True) / boost
            score_grads = (weights * (weight_grads - mean)).astype(q.dtype)
            q_grads.append(dot(k_t[part], score_grads) * scale)
            k_grads.append(dot(q_t[part], score_grads, over=1) * scale)
            v_grads.append(dot(grad_t[part], kept.astype(q.dtype), over=1) * boost)
        for ref, grads in zip(qkv_grads, (q_grads, k_grads, v_grads), strict=True):
            ref[:, lanes] = jnp.concatenate(grads).astype(ref.dtype).T


def _read_masks(masks: Masks, static: Static) -> tuple[Array, Callable[[slice], Array]]:
    """Which keys each query sees, and the function that gives a head's dropout mask."""
    ids, key_words = masks.sequence_ids[...], along_keys(masks.key_words[...])
    return along_keys(ids) == ids, lambda head: static.mask_rule(masks.query_words[head, :], key_words, static.rate)


def along_keys(vector: Array) -> Array:
    """`[1, keys]` as `[keys, queries]`, with only one tile's width transposed."""
    length = vector.shape[1]
    return jnp.concatenate([jnp.broadcast_to(vector, (LANES, length)).T] * (length // LANES), axis=1)


def head_tiles(block: Ref, static: Static) -> Iterator[tuple[slice, list[tuple[slice, slice]]]]:
    """Each tile's lanes, and for each of its heads: its index in the block, and its sublanes once transposed."""
    size, count = static.head_size, LANES // static.head_size
    for tile in range(block.shape[1] // LANES):
        heads = [(slice(tile * count + n, tile * count + n + 1), slice(n * size, (n + 1) * size)) for n in range(count)]
        yield slice(tile * LANES, (tile + 1) * LANES), heads


def _only(tile: Array, part: slice) -> Array:
    """The transposed tile with its other heads zeroed. The matrix unit sums over 128 at the price of 64."""
    zeros, size = jnp.zeros_like(tile[part]), part.stop - part.start
    return jnp.concatenate([tile[part] if start == part.start else zeros for start in range(0, LANES, size)])


def dot(left: Array, right: Array, over: int = 0) -> Array:
    """A float32 product over `left`'s last axis and this axis of `right`."""
    precision = "highest" if left.dtype == jnp.float32 else "default"
    return jax.lax.dot_general(left, right, (((1,), (over,)), ((), ())), precision, jnp.float32)
