"""One vector a sequence, from its token vectors."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bertjax.core.batch import Batch
from bertjax.core.model_config import PooledActivation, Pooling
from bertjax.core.schema import Params
from bertjax.nn.layers import gather


@jax.default_matmul_precision("highest")
def pool(
    hidden: Float[Array, "rows length hidden"], batch: Batch, pooling: Pooling
) -> Float[Array, "rows slots hidden"]:
    slots = batch.starts.shape[1]
    members = jax.nn.one_hot(batch.sequence_ids - 1, slots, dtype=hidden.dtype)  # padding is in no slot
    sizes = members.sum(1)[..., None]
    if pooling.mode == "cls":
        vectors = gather(hidden, batch.starts)
    elif pooling.mode == "mean":
        vectors = jnp.einsum("rls,rlh->rsh", members, hidden) / jnp.maximum(sizes, 1)
    else:
        peaks = jax.vmap(functools.partial(jax.ops.segment_max, num_segments=slots + 1))(hidden, batch.sequence_ids)
        vectors = jnp.where(sizes > 0, peaks[:, 1:], 0)
    return _normalize(vectors) if pooling.normalize else vectors


@functools.partial(jax.jit, static_argnums=2)
@jax.default_matmul_precision("highest")
def project(vectors: Float[Array, "... hidden"], head: Params, pooling: Pooling) -> Float[Array, "... width"]:
    """sentence-transformers' dense layer, which stands between pooling and normalising."""
    vectors = activate_pooled(vectors @ head["kernel"] + head["bias"], pooling.activation)
    return _normalize(vectors) if pooling.normalize else vectors


def activate_pooled(x: Float[Array, "..."], activation: PooledActivation) -> Float[Array, "..."]:
    return x if activation == "none" else jnp.tanh(x) if activation == "tanh" else jax.nn.relu(x)


def _normalize(vectors: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(-1, keepdims=True), 1e-24))
