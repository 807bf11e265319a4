"""Dropout from a counter hash.

Whether an element is kept follows from the product of two hashed words, its row's and its column's (multiply-shift
hashing). That is one multiplication an element, so the backward pass makes the mask again instead of storing it,
and it is plain integer arithmetic, so a CPU, a TPU kernel and the kernel's interpreter all draw the same mask.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, ArrayLike, Bool, Float, Int32, UInt32

Seed = UInt32[ArrayLike, ""]
MaskRule = Callable[[Array, Array, float], Array]


def derive(seed: Seed | None, counter: ArrayLike) -> Seed | None:
    """Return an unrelated seed for each counter. None, which turns dropout off, stays None."""
    return None if seed is None else _hash(seed, counter)


def seed_for(module: nn.Module, deterministic: bool, seed: Seed | None) -> Seed | None:
    """Return `seed`, or in training without one, draw a seed from Flax's "dropout" stream."""
    if deterministic or seed is not None:
        return seed
    return jax.random.bits(module.make_rng("dropout"), (), jnp.uint32)


def mask_words(
    seed: Seed, row_shape: tuple[int, ...], column_shape: tuple[int, ...]
) -> tuple[Int32[Array, "..."], Int32[Array, "..."]]:
    """Hash the words of a mask's rows and columns. The columns' are odd, so a product loses none of a row's bits."""

    def words(stream: int, shape: tuple[int, ...]) -> Array:
        counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return jax.lax.bitcast_convert_type(_hash(_hash(seed, stream), counters), jnp.int32)

    return words(0, row_shape), words(1, column_shape) | 1


def keeps(row_words: Int32[Array, "..."], column_words: Int32[Array, "..."], rate: float) -> Bool[Array, "..."]:
    """Return a mask that is true with probability `1 - rate`. The words broadcast against each other."""
    return row_words * column_words >= int(rate * 2**32) - 2**31


def keeps_by_floats(
    row_words: Int32[Array, "..."], column_words: Int32[Array, "..."], rate: float
) -> Bool[Array, "..."]:
    """Return another such mask, for chips that emulate an integer multiplication in some twenty operations.

    The low bits of a float product are the well-mixed middle of the exact one. A second product, of other bits of the
    words, keeps two rows with nearly equal floats from sharing a mask.
    """

    def low_bits(shift: int) -> Array:
        one_to_two = ((words >> shift) & 0x7FFFFF | 0x3F800000 for words in (row_words, column_words))
        row, column = (jax.lax.bitcast_convert_type(bits, jnp.float32) for bits in one_to_two)
        return jax.lax.bitcast_convert_type(row * column, jnp.int32)

    return (low_bits(0) ^ low_bits(9)) & 0xFFFF >= round(rate * 2**16)


def dropout(x: Float[Array, "... hidden"], rate: float, seed: Seed | None) -> Float[Array, "... hidden"]:
    """Zero each element with probability `rate`, and scale up the rest. Without a seed it changes nothing."""
    if seed is None or rate == 0:
        return x
    tokens, features = mask_words(seed, x.shape[:-1], x.shape[-1:])
    # Scaled in float32: 1 / 0.9 is 0.16% off in bfloat16, which would bias every activation.
    scaled = (x.astype(jnp.float32) * (1 / (1 - rate))).astype(x.dtype)
    return jnp.where(keeps(tokens[..., None], features, rate), scaled, 0)


def mask_rule_for(device: jax.Device) -> MaskRule:
    """Choose the rule for attention's masks, which are large enough that their cost shows."""
    if device.device_kind in ("TPU v2", "TPU v3", "TPU v4"):
        return keeps_by_floats
    return keeps


def _hash(seed: Seed, counter: ArrayLike) -> UInt32[Array, "..."]:
    """Hash as SplitMix does, in 32 bits: a golden-ratio stride, then MurmurHash3's finaliser."""
    x = seed + (jnp.asarray(counter, jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
