"""Which part of each array a device holds, and the collectives that go between parts and wholes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from bertjax.parallel.mesh import REPLICA, SHARD, WHOLE

_TOO_SMALL_TO_SPLIT = 2**12
row_axes: ContextVar[tuple[str, ...]] = ContextVar("row_axes", default=())
"""The named axes that a batch's rows are split over, while a function for one device is traced"""


@contextlib.contextmanager
def per_device(axes: tuple[str, ...]) -> Iterator[None]:
    token = row_axes.set(axes)
    try:
        yield
    finally:
        row_axes.reset(token)


def split(shape: tuple[int, ...], shards: int) -> PartitionSpec:
    """Matrices are split along their first axis that divides evenly. Everything else is whole on every device."""
    if shards > 1 and len(shape) == 2 and math.prod(shape) >= _TOO_SMALL_TO_SPLIT:
        for axis, size in enumerate(shape):
            if size % shards == 0:
                return PartitionSpec(*[None] * axis, SHARD)
    return WHOLE


def gather(part: Array, partition: PartitionSpec) -> Array:
    """On each device: the whole tensor, from every device's part."""
    return part if partition == WHOLE else jax.lax.all_gather(part, SHARD, axis=len(partition) - 1, tiled=True)


def reduce(whole: Array, partition: PartitionSpec) -> Array:
    """On each device: its part of the sum over all devices."""
    if partition == WHOLE:
        # A CPU would copy the tensor even to sum it over one device.
        return jax.lax.psum(whole, row_axes.get()) if jax.lax.axis_size(row_axes.get()) > 1 else whole
    return jax.lax.psum(jax.lax.psum_scatter(whole, SHARD, scatter_dimension=len(partition) - 1, tiled=True), REPLICA)


def all_rows(own: Array) -> Array:
    """Gather an array's rows from every device, for a loss that compares sequences. Outside a step it changes nothing.

    Gradients flow back to the device that a row came from.

    Args:
        own: This device's rows.

    Examples:
        >>> bertjax.all_rows(np.zeros((2, 3))).shape
        (2, 3)
    """
    for axis in reversed(row_axes.get()):
        own = jax.lax.all_gather(own, axis, tiled=True)
    return own


def without_padding(function: Callable[[Any], Array], rows: Any, is_real: Array, most: int) -> Array:
    """`function(rows)`, from the real rows of all devices, `most` at most, dealt out evenly and filled up with 0."""
    axes = row_axes.get()
    devices, device = jax.lax.axis_size(axes), jax.lax.axis_index(axes)
    if (share := -(-most // devices)) >= len(is_real):
        return function(rows)
    earlier = jnp.where(jnp.arange(devices) < device, all_rows(is_real.sum(keepdims=True)), 0).sum()
    places = jnp.where(is_real, earlier + is_real.cumsum() - 1, share * devices)

    def dealt(own: Array) -> Array:
        everyone = jnp.zeros((share * devices, *own.shape[1:]), own.dtype).at[places].add(own, mode="drop")
        return jax.lax.psum_scatter(everyone, axes, tiled=True)

    return all_rows(function(jax.tree.map(dealt, rows))).at[places].get(mode="fill", fill_value=0)
