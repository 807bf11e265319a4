"""Attention within packed rows through cuDNN's fused kernel, for NVIDIA GPUs.

JAX's public binding takes a packing mask but has no dropout, and cuDNN's own generator could not be replayed after a
resume. So training with attention dropout uses the plain form.
"""

from typing import Literal

import jax
import jax.numpy as jnp

from bertjax.nn.kernels.attention_reference import SequenceIds, Tokens

IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"


def attend(
    query: Tokens, key: Tokens, value: Tokens, sequence_ids: SequenceIds, *, heads: int, window: int | None = None
) -> Tokens:
    """Attend as `attention_reference.attend` does, without dropout."""
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
    visible = sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :]
    if window is not None:  # JAX lets cuDNN's own window look only to the left.
        places = jnp.arange(query.shape[1])
        visible &= abs(places[:, None] - places) <= window
    return jax.nn.dot_product_attention(q, k, v, mask=visible, implementation=IMPLEMENTATION).reshape(query.shape)
