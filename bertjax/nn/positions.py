"""Positions that act within attention: rotary ones, and those that go by the distance between two tokens."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, ArrayLike, Float, Int

from bertjax.core.model_config import ModelConfig
from bertjax.nn.compute import Compute
from bertjax.nn.kernels.rotary import Rotary
from bertjax.nn.layers import layer_norm

Positions = Int[ArrayLike, "#rows length"]


def rotary(positions: Positions, head_size: int, theta: float) -> Rotary:
    """The angles of tokens at these positions."""
    return Rotary(jnp.asarray(positions)[..., None] * frequencies(head_size, theta))


def frequencies(head_size: int, theta: float) -> np.ndarray:
    """Rounded where Transformers rounds them, since a long row multiplies their error by thousands."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)


class Relative(nn.Module):
    """What all layers share of relative attention. A sequence's tokens lie side by side, so columns give distances.

    That is a row for each `query - key`, from `-length` to `length`: each head's bias for "bias" (MPNet), and a vector
    for "disentangled" (DeBERTa).
    """

    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, length: int) -> Float[Array, "distances width"]:
        config, is_bias = self.config, self.config.relative_attention == "bias"
        shape = config.relative_buckets, config.num_heads if is_bias else config.hidden_size
        table = jnp.asarray(self.param("table", nn.initializers.normal(config.init_std), shape))
        reach = config.relative_distance
        distances = jnp.arange(2 * length + 1) - length
        rows = jnp.asarray(buckets(config))[jnp.clip(distances, -reach, reach) + reach]
        table = table.astype(jnp.float32) if is_bias else layer_norm(config, self.compute, "norm")(table)
        return table[rows]


def buckets(config: ModelConfig) -> np.ndarray:
    """The table's row for each `query - key` within `relative_distance`: exact nearby, and logarithmic further off."""
    half, reach = config.relative_buckets // 2, config.relative_distance
    exact, signed = half // 2, np.arange(-reach, reach + 1)
    distance = np.abs(signed)
    logs = np.log(np.maximum(distance, 1).astype(np.float32) / exact)  # float32, to cut where Transformers does
    if config.relative_attention == "bias":
        far = exact + (logs / np.float32(np.log(reach / exact)) * (half - exact)).astype(int)
        return np.where(distance < exact, distance, np.minimum(far, half - 1)) + half * (signed < 0)
    far = exact + np.ceil(logs / np.log(np.float32((reach - 1) / exact)) * (exact - 1)).astype(int)
    return np.clip(np.sign(signed) * np.where(distance <= exact, distance, far) + half, 0, 2 * half - 1)
