"""Attention within packed rows through JAX's splash kernel, for TPUs. It takes any shape, and has no dropout.

Splash masks by segment ids but skips no block for them, and the dynamic mask that would make it skip is a dense
`[length, length]` array. So it is handed our table of blocks in place of the one that it derives from a mask.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array

from bertjax.nn.kernels import blocks
from bertjax.nn.kernels.attention_reference import HIDDEN_SCORE, SequenceIds, Tokens


def attend(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    sequence_ids: SequenceIds,
    *,
    heads: int,
    window: int | None = None,
    block: int | None = None,
    interpret: bool = False,
) -> Tokens:
    """Attend as `attention_reference.attend` does.

    Splash takes one row, so the rows are joined, and the table keeps them apart.
    """
    rows, length, hidden = query.shape
    block = blocks.block_size(length, window, block)
    ids = blocks.padded_ids(sequence_ids, block)
    query = (query.astype(jnp.float32) * (hidden // heads) ** -0.5).astype(query.dtype)
    qkv = tuple(blocks.pad(x, block).reshape(ids.size, heads, -1).swapaxes(0, 1) for x in (query, key, value))
    out = _attend(functools.partial(_splash, block, window, interpret), ids, qkv)
    return out.swapaxes(0, 1).reshape(rows, -1, hidden)[:, :length]


def _splash(block: int, window: int | None, interpret: bool, ids: Array, qkv: tuple[Array, ...]) -> Any:
    """Run splash on the joined rows, with our table of the blocks to visit."""
    others, is_visited = blocks.visits(ids, block, window)
    rows, count, steps = others.shape
    others += count * jnp.arange(rows, dtype=jnp.int32)[:, None, None]
    index_type = jnp.int16 if rows * count <= 2**15 else jnp.int32  # SMEM is scarce.
    tables = others.astype(index_type).reshape(1, -1, steps), is_visited.astype(jnp.int8).reshape(1, -1, steps)
    places: Any = None if window is None else jnp.arange(ids.size, dtype=jnp.int32)

    def mask_info(others: Array, is_visited: Array) -> MaskInfo:
        return MaskInfo(others, mask_next=None, block_mask=is_visited, partial_mask_blocks=None, q_sequence=places)

    # Its fused backward pass would keep a copy of the queries' gradient for each block of keys.
    sizes = ("block_q", "block_kv", "block_q_dq", "block_kv_dq", "block_q_dkv", "block_kv_dkv")
    kernel = splash.SplashAttentionKernel(
        fwd_mask_info=mask_info(*tables),
        dq_mask_info=mask_info(*tables),
        dkv_mask_info=mask_info(*(table.mT for table in tables)),
        block_sizes=splash.BlockSizes(**dict.fromkeys(sizes, block)),  # type: ignore[arg-type]
        mask_function=None if window is None else _within(window),
        mask_value=HIDDEN_SCORE,
        is_mqa=False,
        save_residuals=False,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        interpret=interpret,
    )
    return kernel(*qkv, splash.SegmentIds(ids.ravel(), ids.ravel()))


@functools.cache  # Splash is traced again for each new function.
def _within(window: int) -> Callable[[Array, Array], Array]:
    return lambda queries, keys: (queries - window <= keys) & (keys <= queries + window)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: Callable[..., Array], ids: Array, qkv: tuple[Array, ...]) -> Array:
    """Run both passes at the tokens' precision.

    Splash takes its precision from the context, and a backward pass is traced outside the model's.
    """
    with _precision(qkv[0]):
        return kernel(ids, qkv)


def _forward(kernel: Callable[..., Array], ids: Array, qkv: tuple[Array, ...]) -> Any:
    with _precision(qkv[0]):
        return jax.vjp(functools.partial(kernel, ids), qkv)


def _backward(_: Callable[..., Array], pull_back: Any, out_grad: Array) -> Any:
    with _precision(out_grad):
        return None, *pull_back(out_grad)


_attend.defvjp(_forward, _backward)


def _precision(tokens: Array) -> contextlib.AbstractContextManager[None]:
    return jax.default_matmul_precision("highest" if tokens.dtype == jnp.float32 else None)
