"""Devices of a TPU slice that is not attached. libtpu, Google's compiler, needs only their description."""

import importlib.util
import os
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.planning.chips import Slice

# Without these, libtpu asks a cloud metadata server what machine it is on, and takes a lock on the chips.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def prepare_process() -> None:
    """Let this process compile for any TPU, and run on none. Call it before JAX is imported."""
    if importlib.util.find_spec("libtpu") is None:
        raise BertjaxError("planning needs Google's TPU compiler, which runs on x86-64 Linux: pip install 'jax[tpu]'")
    os.environ.update(ENVIRONMENT)


def devices_of(tpu: Slice) -> list[Any]:
    """Return the slice's devices, which JAX can compile for but not run on."""
    from jax.experimental import topologies

    options: dict[str, Any] = {}
    if tpu.chip.cores == 2:  # as on Cloud TPU, where a chip's two cores act as one device
        options = {"chip_config_name": "megacore"}
    if tpu.chips == 1:
        options = {"chips_per_host_bounds": (1, 1, 1)}
    name = f"{tpu.chip.name}:{'x'.join(map(str, tpu.shape))}"
    return list(topologies.get_topology_desc(name, "tpu", **options).devices)
