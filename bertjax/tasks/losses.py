"""Losses that tasks share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def cross_entropy(logits: Float[Array, "... classes"], labels: Int[Array, "..."]) -> Float[Array, "..."]:
    # A comparison where a gather would be natural: its gradient then fuses into the matmul, with no scatter.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)
