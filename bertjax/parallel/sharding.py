"""Which part of each parameter a device holds, and the collectives that go between parts and wholes."""

import contextlib
import math

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from bertjax.core.schema import Spec
from bertjax.parallel.mesh import REPLICA, SHARD, WHOLE

_TOO_SMALL_TO_SPLIT = 2**12


def split(spec: Spec, shards: int) -> PartitionSpec:
    """Matrices are split along their first axis that divides evenly. Everything else is whole on every device."""
    if shards > 1 and len(spec.shape) == 2 and math.prod(spec.shape) >= _TOO_SMALL_TO_SPLIT:
        for axis, size in enumerate(spec.shape):
            if size % shards == 0:
                return PartitionSpec(*[None] * axis, SHARD)
    return WHOLE


def gather(part: Array, partition: PartitionSpec) -> Array:
    """On each device: the whole tensor, from every device's part."""
    return part if partition == WHOLE else jax.lax.all_gather(part, SHARD, axis=len(partition) - 1, tiled=True)


def reduce(whole: Array, partition: PartitionSpec, axes: tuple[str, ...]) -> Array:
    """On each device: its part of the sum over all devices."""
    if partition == WHOLE:
        # A CPU would copy the tensor even to sum it over one device.
        return jax.lax.psum(whole, axes) if jax.lax.axis_size(axes) > 1 else whole
    return jax.lax.psum(jax.lax.psum_scatter(whole, SHARD, scatter_dimension=len(partition) - 1, tiled=True), REPLICA)


def all_rows(own: Array) -> Array:
    """On each device: every device's rows. Gradients flow back to the device that a row came from."""
    for axis in SHARD, REPLICA:
        with contextlib.suppress(NameError):  # `pmap` names only one of the axes
            own = jax.lax.all_gather(own, axis, tiled=True)
    return own
