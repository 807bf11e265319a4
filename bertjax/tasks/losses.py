"""Losses that tasks share."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

IMPOSSIBLE = -1e30  # a logit with no probability; finite, so that a softmax over nothing else has a finite gradient


def cross_entropy(logits: Float[Array, "... classes"], labels: Int[Array | np.ndarray, "..."]) -> Float[Array, "..."]:
    # A comparison where a gather would be natural: it fuses with the sum beside it, and its gradient is no scatter.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    return jnp.log(jnp.exp(shifted).sum(-1)) - jnp.where(is_label, shifted, 0).sum(-1)


def weighted(losses: Array, weights: Array) -> Array:
    """Multiply the losses by their weights. It also selects, so that whatever padding computed cannot reach a sum."""
    return jnp.where(weights > 0, losses, 0) * weights
