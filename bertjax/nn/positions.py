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
    """Return the angles of tokens at these positions."""
    return Rotary(jnp.asarray(positions)[..., None] * frequencies(head_size, theta))


def frequencies(head_size: int, theta: float) -> np.ndarray:
    """Return the angle by which each pair of features turns from one position to the next.

    They are rounded where Transformers rounds them, since a long row multiplies their error by thousands.
    """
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
        config = self.config
        is_bias = config.relative_attention == "bias"
        width = config.num_heads if is_bias else config.hidden_size
        initializer = nn.initializers.normal(config.init_std)
        table = jnp.asarray(self.param("table", initializer, (config.relative_buckets, width)))
        reach = config.relative_distance
        distances = jnp.arange(2 * length + 1) - length
        rows = jnp.asarray(buckets(config))[jnp.clip(distances, -reach, reach) + reach]
        if is_bias:
            return table.astype(jnp.float32)[rows]
        return layer_norm(config, self.compute, "norm")(table)[rows]


def buckets(config: ModelConfig) -> np.ndarray:
    """Return the table's row for each `query - key` within `relative_distance`.

    Near distances have a row each, and further ones share rows on a logarithmic scale.
    """
    half = config.relative_buckets // 2
    exact = half // 2
    reach = config.relative_distance
    signed = np.arange(-reach, reach + 1)
    distance = np.abs(signed)
    logs = np.log(np.maximum(distance, 1).astype(np.float32) / exact)  # In float32, to cut where Transformers does.
    if config.relative_attention == "bias":
        far = exact + (logs / np.float32(np.log(reach / exact)) * (half - exact)).astype(int)
        return np.where(distance < exact, distance, np.minimum(far, half - 1)) + half * (signed < 0)
    far = exact + np.ceil(logs / np.log(np.float32((reach - 1) / exact)) * (exact - 1)).astype(int)
    return np.clip(np.sign(signed) * np.where(distance <= exact, distance, far) + half, 0, 2 * half - 1)
