"""One vector a sequence, from its token vectors."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bertjax.core.batch import Batch
from bertjax.core.model_config import PooledActivation
from bertjax.nn.layers import gather


def pool(hidden: Float[Array, "rows length hidden"], batch: Batch, mode: str) -> Float[Array, "rows *slots hidden"]:
    """The first token, or the mean or maximum over each sequence's own tokens. An empty slot gets finite values."""
    if mode == "cls":
        return gather(hidden, batch.starts)
    slots = batch.starts[0].size
    members = jax.nn.one_hot(batch.sequence_ids - 1, slots, dtype=hidden.dtype)  # padding is in no slot
    sizes = members.sum(1)[..., None]
    if mode == "mean":
        vectors = jnp.einsum("rls,rlh->rsh", members, hidden) / jnp.maximum(sizes, 1)
    else:
        peaks = jax.vmap(functools.partial(jax.ops.segment_max, num_segments=slots + 1))(hidden, batch.sequence_ids)
        vectors = jnp.where(sizes > 0, peaks[:, 1:], 0)
    return vectors.reshape(*batch.starts.shape, -1)


def activate_pooled(x: Float[Array, "..."], activation: PooledActivation) -> Float[Array, "..."]:
    return x if activation == "none" else jnp.tanh(x) if activation == "tanh" else jax.nn.relu(x)


def normalize(vectors: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(-1, keepdims=True), 1e-24))
