"""Attention within packed rows through cuDNN's fused kernel, for NVIDIA GPUs.

JAX's public binding takes a packing mask but has no dropout, and cuDNN's own generator could not be replayed after a
resume. So training with attention dropout uses the plain form.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bertjax.nn.dropout import Seed
from bertjax.nn.kernels import attention_reference
from bertjax.nn.kernels.attention_reference import SequenceIds, Tokens

IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"


def attend(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    sequence_ids: SequenceIds,
    *,
    heads: int,
    rate: float = 0.0,
    seed: Seed | None = None,
) -> Tokens:
    if seed is not None and rate:
        return attention_reference.attend(query, key, value, sequence_ids, heads=heads, rate=rate, seed=seed)
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
    visible = sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=visible, implementation=IMPLEMENTATION).reshape(query.shape)


def agrees_with_reference(device: jax.Device, length: int, hidden: int, heads: int, dtype: str) -> bool:
    """Run both passes on this device. Raises if this cuDNN, card or shape is not supported."""
    tensors = np.random.default_rng(0).standard_normal((4, 2, length, hidden), np.float32).astype(jnp.dtype(dtype))
    ids = np.stack([np.arange(length) * 3 // length, np.ones(length, int)])

    def both_passes(form: Callable[..., Tokens], tensors: Array) -> Array:
        out, pull_back = jax.vjp(lambda q, k, v: form(q, k, v, ids, heads=heads), *tensors[:3])
        return jnp.stack([out, *pull_back(tensors[3])]).astype(jnp.float32)

    run, placed = jax.jit(both_passes, static_argnums=0), jax.device_put(tensors, device)
    fused, plain = np.asarray(run(attend, placed)), np.asarray(run(attention_reference.attend, placed))
    return bool(np.abs(fused - plain).max() < 0.05 * np.abs(plain).max())
