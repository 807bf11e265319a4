"""The devices, as a mesh of replicas and shards. A batch's rows are split over both axes."""

from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bertjax.core.errors import BertjaxError
from bertjax.core.task import Grid

REPLICA, SHARD = AXES = ("replica", "shard")
WHOLE, BY_ROWS = PartitionSpec(), PartitionSpec(AXES)

# More would save little memory, and cut BERT's matrices into slivers that a TPU pads.
_MOST_SHARDS = 8


def make_mesh(devices: Sequence[jax.Device] | None = None, shards: int | None = None) -> Mesh:
    devices = devices or jax.devices()
    if shards is None:
        shards = max(count for count in range(1, _MOST_SHARDS + 1) if len(devices) % count == 0)
    if len(devices) % shards:
        raise BertjaxError(f"train.shards is {shards}, which does not divide the {len(devices)} devices")
    grid = mesh_utils.create_device_mesh((len(devices) // shards, shards), devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto, AxisType.Auto))


def first_device(mesh: Mesh) -> jax.Device:
    return mesh.devices.flat[0]


def describe(mesh: Mesh) -> str:
    return f"{mesh.size} x {first_device(mesh).device_kind}"


def grid_for(mesh: Mesh, accumulation: int = 1) -> Grid:
    platform = first_device(mesh).platform
    # A CPU is fastest while a batch's activations stay in cache; an accelerator wants large matmuls.
    tokens_per_device = 1024 if platform == "cpu" else 8192
    return Grid(mesh.size * accumulation, 128 if platform == "tpu" else 1, mesh.size * tokens_per_device, accumulation)


def on(mesh: Mesh, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(mesh, spec)
