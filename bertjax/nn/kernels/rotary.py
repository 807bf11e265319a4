"""Rotary positions (Su et al. 2021), in the form that suits each kernel.

Each feature in the first half of a head turns with its partner in the second half.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bertjax.nn.kernels.tiles import LANES

Tokens = Float[Array, "rows length hidden"]


class Rotary(NamedTuple):
    """How far each token's queries and keys turn. The angles take no gradient."""

    angles: Float[Array, "#rows tokens half"]

    def turn(self, x: Tokens) -> Tokens:
        """Turn half a head at a time, which is fastest on a CPU."""
        cos, sin = (table[:, :, None] for table in self._cos_and_sin(x.shape[1]))
        heads = x.reshape(*x.shape[:2], -1, 2 * cos.shape[-1]).astype(jnp.float32)
        first, second = jnp.split(heads, 2, axis=-1)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return turned.reshape(x.shape).astype(x.dtype)

    def turn_at_full_width(self, x: Tokens) -> Tokens:
        """Turn whole registers at a time, for a TPU, where half a head would fill a quarter of the lanes."""
        cos, sin = self._cos_and_sin(x.shape[1])
        half = cos.shape[-1]
        hidden = x.shape[-1]
        width = math.gcd(math.lcm(2 * half, LANES), hidden)
        heads = width // (2 * half)
        cos = jnp.concatenate([cos, cos] * heads, axis=-1)
        sin = jnp.concatenate([-sin, sin] * heads, axis=-1)
        is_first = jnp.arange(width) % (2 * half) < half
        turned = []
        for tile in jnp.split(x.astype(jnp.float32), hidden // width, axis=-1):
            partners = jnp.where(is_first, jnp.roll(tile, -half, axis=-1), jnp.roll(tile, half, axis=-1))
            turned.append((tile * cos + partners * sin).astype(x.dtype))
        return jnp.concatenate(turned, axis=-1)

    def transposed(self, rows: int, length: int) -> Float[Array, "rows head_size length"]:
        """Return the table for `turn_transposed`, which has each row's cosines above its sines."""
        table = jnp.concatenate(self._cos_and_sin(length), axis=-1).mT
        return jnp.broadcast_to(table, (rows, *table.shape[1:]))

    def _cos_and_sin(self, length: Any) -> tuple[Array, Array]:
        """Return the cosines and sines for rows of this length, which may have been padded."""
        angles = jax.lax.stop_gradient(self.angles)
        angles = jnp.pad(angles, ((0, 0), (0, length - angles.shape[1]), (0, 0)))
        return jnp.cos(angles), jnp.sin(angles)


def turn_transposed(tile: Array, table: Array, backward: bool = False) -> Array:
    """Turn `[features, tokens]` within a kernel, in float32. Half a head is whole registers, so nothing has to move."""
    half = len(table) // 2
    cos = table[:half]
    sin = -table[half:] if backward else table[half:]
    tile = tile.astype(jnp.float32)
    turned = []
    for start in range(0, len(tile), 2 * half):
        first = tile[start : start + half]
        second = tile[start + half : start + 2 * half]
        turned += [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned)
