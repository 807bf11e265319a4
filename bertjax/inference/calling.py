"""Which attention a call of the model gets, where the caller and not bertjax has shaped and placed the arrays."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.core.batch import Array
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import ComputeConfig
from bertjax.data.ragged import round_up
from bertjax.nn.compute import Compute, choose_compute
from bertjax.parallel.sharding import row_axes

LANES = 128


def compute_for_call(settings: ComputeConfig, config: ModelConfig, length: int, arrays: Any, is_plain: bool) -> Compute:
    """Choose the dtype and the attention for one call of the model.

    A call `is_plain` if it wants no attention weights and has no dropout, whose masks must not change under a trace.
    """
    is_short = length <= LANES // 2  # and would be mostly padding
    is_inference = is_plain and _is_direct(arrays)
    if settings.attention == "auto" and (is_short or not (row_axes.get() or is_inference)):
        settings = dataclasses.replace(settings, attention="xla")
    compute = choose_compute(settings, config, round_up(length, LANES), jax.local_devices()[0], not is_inference)
    if compute.attention == "xla" or length % LANES == 0:
        return compute
    return _Padding(**vars(compute))


def _is_direct(arrays: Any) -> bool:
    """Say whether the arrays are concrete and on one device.

    XLA cannot split a kernel over devices, and what is traced may yet be sharded, or differentiated in any way.
    """
    fresh = jax.lax.iota(jnp.int32, 1)  # shows a trace or a mesh that none of the arrays does
    leaves = [fresh, *(leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return False
    platform = jax.local_devices()[0].platform
    placements: set[Any] = {leaf.sharding for leaf in leaves}
    return all([device.platform for device in placement.device_set] == [platform] for placement in placements)


@dataclass(frozen=True)
class _Padding(Compute):
    """A `Compute` that pads rows for the kernel alone, so matmuls do no more work and outputs keep their shapes."""

    def attend(self, query: Array, *others: Array, **options: Any) -> jax.Array:
        length = query.shape[1]
        widths = [(0, 0), (0, -length % LANES), (0, 0)]
        padded = [jnp.pad(array, widths[: array.ndim]) for array in (query, *others)]
        return super().attend(*padded, **options)[:, :length]
