"""The small parts that the encoder and the heads share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from bertjax.core.model_config import Activation, ModelConfig
from bertjax.nn.compute import Compute

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def dense(features: int, config: ModelConfig, dtype: str, name: str) -> nn.Dense:
    return nn.Dense(features, dtype=dtype, kernel_init=nn.initializers.normal(config.init_std), name=name)


def layer_norm(config: ModelConfig, compute: Compute, name: str) -> nn.LayerNorm:
    # The one-pass variance loses digits that float32 results would show and bfloat16 ones cannot.
    one_pass = compute.dtype != "float32"
    return nn.LayerNorm(config.norm_epsilon, compute.dtype, use_fast_variance=one_pass, name=name)


def activate(x: Float[Array, "..."], activation: Activation) -> Float[Array, "..."]:
    return _ACTIVATIONS[activation](x.astype(jnp.float32)).astype(x.dtype)


def gather(
    tokens: Float[Array, "rows length hidden"], at: Int[Array, "rows *picks"]
) -> Float[Array, "rows *picks hidden"]:
    """Tokens from within each row. As a matmul it is fast on a TPU in both passes, and needs no collective."""
    picks = jax.nn.one_hot(at, tokens.shape[1], dtype=tokens.dtype)
    return jnp.einsum("r...l,rlh->r...h", picks, tokens)
