"""One vector a sequence, from its token vectors."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from bertjax.core.batch import Batch
from bertjax.core.model_config import ModelConfig, PooledActivation, Pooling
from bertjax.nn.layers import gather, is_long


def pool(hidden: Float[Array, "rows length hidden"], batch: Batch, mode: str) -> Float[Array, "rows *slots hidden"]:
    """The first token, or the mean or maximum over each sequence's own tokens. An empty slot gets finite values."""
    if mode == "cls":
        return gather(hidden, batch.starts)
    slots = batch.starts[0].size

    def by_slot(reduce: Callable[..., Array], values: Array) -> Array:
        """Padding is in no slot."""
        return jax.vmap(functools.partial(reduce, num_segments=slots))(values, batch.sequence_ids - 1)

    if mode == "mean" and not is_long(hidden.shape[1]):
        members = jax.nn.one_hot(batch.sequence_ids - 1, slots, dtype=hidden.dtype)
        vectors = jnp.einsum("rls,rlh->rsh", members, hidden) / jnp.maximum(members.sum(1)[..., None], 1)
    else:
        sizes = by_slot(jax.ops.segment_sum, jnp.ones_like(hidden[..., :1]))
        if mode == "mean":
            vectors = by_slot(jax.ops.segment_sum, hidden) / jnp.maximum(sizes, 1)
        else:
            vectors = jnp.where(sizes > 0, by_slot(jax.ops.segment_max, hidden), 0)
    return vectors.reshape(*batch.starts.shape, -1)


def without_prompts(batch: Batch) -> Batch:
    """To pool by: each sequence starts after its prompt, whose tokens count as padding."""
    if batch.prompt_lengths is None:
        return batch
    by_slot = batch.prompt_lengths.reshape(batch.starts.shape[0], -1)
    is_text = batch.positions >= jnp.take_along_axis(by_slot, batch.sequence_ids - 1, axis=1, mode="clip")
    return batch._replace(sequence_ids=batch.sequence_ids * is_text, starts=batch.starts + batch.prompt_lengths)


class DenseLayers(nn.Module):
    """sentence-transformers' dense layers. The last one's parameters are this module's own."""

    config: ModelConfig
    width: int
    pooling: Pooling = Pooling()

    @nn.compact
    def __call__(self, x: Float[Array, "*each hidden"]) -> Float[Array, "*each width"]:
        for index, (width, activation, has_bias) in enumerate(self.pooling.inner_layers):
            alone = Pooling(activation=activation, has_bias=has_bias)
            x = DenseLayers(self.config, width, alone, name=f"inner_{index}")(x)
        kernel = self.param("kernel", nn.initializers.normal(self.config.init_std), (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        bias = bias if self.pooling.has_bias else jax.lax.stop_gradient(bias)
        return activate_pooled(x @ kernel + bias, self.pooling.activation)


def activate_pooled(x: Float[Array, "..."], activation: PooledActivation) -> Float[Array, "..."]:
    return x if activation == "none" else jnp.tanh(x) if activation == "tanh" else jax.nn.relu(x)


def normalize(vectors: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(-1, keepdims=True), 1e-24))
