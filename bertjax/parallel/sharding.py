"""Which part of each array a device holds, and the collectives that go between parts and wholes."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

import jax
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
    """Every device's rows, and on the host just these. Gradients flow back to the device that a row came from."""
    for axis in reversed(row_axes.get()):
        own = jax.lax.all_gather(own, axis, tiled=True)
    return own
