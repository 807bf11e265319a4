"""The checks of `bertjax doctor`, as one host makes them. Each returns what it found, or raises."""

import dataclasses
import platform
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bertjax.base import storage
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import file_errors
from bertjax.core.run_config import RunConfig, read_run_config
from bertjax.parallel import cpu, sharding, transfer
from bertjax.parallel.devices import devices
from bertjax.parallel.mesh import AXES, BY_ROWS, SHARD, describe, first_device, make_mesh, on
from bertjax.parallel.versions import KNOWN_GOOD, installed, is_known_good, version_problem

_PACKAGES = ("bertjax", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")
# configs/reference_128.toml, with so few layers that it compiles in seconds.
_REFERENCE = {"task": "pretrain", "model": "base", "architecture.num_layers": 2, "data.max_length": 128}


def versions() -> str:
    """Check that the installed packages work together."""
    by_package = {name: installed(name) for name in _PACKAGES}
    packages = ", ".join(f"{name} {version}" for name, version in by_package.items() if version)
    summary = f"{packages}, Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    problem = version_problem()
    if problem:
        raise BertjaxError(f"{summary}: {problem}")
    if by_package["libtpu"] and not is_known_good():
        return f"{summary}; only jax {KNOWN_GOOD['jax']} with libtpu {KNOWN_GOOD['libtpu']} is known to work"
    return summary


def attached(config: RunConfig) -> str:
    """Check that the devices that the config asks for are attached."""
    mesh = make_mesh(devices(config.compute.device), config.train.shards)
    memory_stats = first_device(mesh).memory_stats() or {}
    memory = memory_stats.get("bytes_limit")
    if not memory:
        return describe(mesh)
    return f"{describe(mesh)}, {memory / 2**30:.1f} GiB each"


def bfloat16() -> str:
    """Check a matmul on each device. Sums of small integers are exact in float32, so adding in fewer bits shows."""
    left, right = np.random.default_rng(0).integers(-16, 17, (2, 256, 256))
    multiply = jax.jit(lambda x, y: jnp.matmul(x, y, preferred_element_type=jnp.float32))
    for device in jax.local_devices():
        operands = jax.device_put([left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)], device)
        error = np.abs(np.asarray(multiply(*operands)) - left @ right).max()
        if error:
            raise BertjaxError(f"a matmul on {device} is off by {error:g}; set compute.dtype=float32")
    return "a matmul is exact on every device"


def kernels() -> str:
    """Check that each attention kernel of this device agrees with XLA's attention."""
    from bertjax.nn.kernels.check import check_kernels  # Pallas is slow to import

    problem_by_kernel = check_kernels(jax.local_devices()[0])
    if not problem_by_kernel:
        return "this device uses none"
    failures = [f"{name}: {problem}" for name, problem in problem_by_kernel.items() if problem]
    if failures:
        raise BertjaxError("; ".join(failures))
    return f"as XLA's attention: {', '.join(problem_by_kernel)}"


def folder_for(config: RunConfig) -> Path:
    """Return the output, or the nearest folder above it that exists, so that a check leaves no folder behind."""
    output = storage.as_path(config.output or ".")
    if storage.is_remote(output):
        return output
    output = output.absolute()
    return next(folder for folder in (output, *output.parents) if folder.exists())


def writing(config: RunConfig, name: str) -> str:
    """Check that a file of this name can be written to the output, and read back."""
    content = name.encode()
    with file_errors("write", storage.as_path(config.output or ".")):
        folder = folder_for(config)
        storage.write_bytes(folder / name, content)
        if storage.read_range(folder / name, 0, len(content)) != content:
            raise BertjaxError(f"a file in {folder} came back changed")
    if not config.output:
        return f"wrote and read a file in {folder}, as output is not set"
    return f"wrote and read a file in {folder}"


def sharing(config: RunConfig, names: Sequence[str]) -> str:
    """Check that this host sees the file that each host wrote."""
    unseen_hosts = [host for host, name in enumerate(names) if not (folder_for(config) / name).exists()]
    if unseen_hosts:
        remedy = "set output to a gs:// path, or to a disk that all hosts share"
        raise BertjaxError(f"{config.output} does not show what host {some(unseen_hosts)} wrote; {remedy}")
    return "every host sees the others' files"


def collective(config: RunConfig) -> str:
    """Check the reduction and the gather that a step's gradients and weights go through."""
    mesh = _mesh_of_any_devices(config)
    values = np.random.default_rng(0).integers(256, size=(mesh.size, 8 * mesh.shape[SHARD], 512)).astype(np.float32)
    partition = sharding.split(values.shape[1:], mesh.shape[SHARD])

    @sharding.per_device(AXES)
    def total(local_values: jax.Array) -> jax.Array:
        return sharding.gather(sharding.reduce(local_values[0], partition), partition)[None]

    mapped = jax.shard_map(total, mesh=mesh, in_specs=BY_ROWS, out_specs=BY_ROWS, check_vma=False)
    sums = jax.jit(mapped)(transfer.place_copy(values, on(mesh, BY_ROWS)))
    for shard in sums.addressable_shards:
        if not np.array_equal(shard.data[0], values.sum(0)):
            raise BertjaxError(f"the sum over all devices is wrong on {shard.device}")
    return f"a sum over {describe(mesh)} is exact"


def reference_step(config: RunConfig) -> str:
    """Time a few steps of pretraining, and check that the loss and the gradients are finite."""
    from bertjax.planning import report, timing  # late, so that a library that does not import fails only this
    from bertjax.training.build import build_run

    mesh = _mesh_of_any_devices(config)
    is_cpu = first_device(mesh).platform == "cpu"
    rows_per_device = 2 if is_cpu else 64
    steps = 2 if is_cpu else 20
    keys = {"train.batch_size": rows_per_device * mesh.size, "train.sharding": config.train.sharding}
    reference = dataclasses.replace(read_run_config(_REFERENCE, keys), compute=config.compute)
    run = build_run(reference, mesh, synthetic=True)
    with cpu.reusing_memory(mesh):
        state = run.step.init(run.start.initial_params())
        figures = timing.time_steps(run.step, state, run.batch_at, steps, None)
    if not figures["finite"]:
        raise BertjaxError(f"the loss or a gradient is not finite: {report.describe_step(figures)}")
    return report.describe_step(figures)


def _mesh_of_any_devices(config: RunConfig) -> Mesh:
    """Return a mesh of whatever is attached, so that the wrong kind of device fails only its own check."""
    return make_mesh(devices(), config.train.shards)
