"""The checks of `bertjax doctor`, as one host makes them. Each says what it found, or raises."""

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
    present = {name: version for name in _PACKAGES if (version := installed(name))}
    listed = ", ".join(f"{name} {version}" for name, version in present.items())
    found = f"{listed}, Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    if problem := version_problem():
        raise BertjaxError(f"{found}: {problem}")
    if "libtpu" in present and not is_known_good():
        return f"{found}; only jax {KNOWN_GOOD['jax']} with libtpu {KNOWN_GOOD['libtpu']} is known to work"
    return found


def attached(run: RunConfig) -> str:
    mesh = make_mesh(devices(run.compute.device), run.train.shards)
    memory = (first_device(mesh).memory_stats() or {}).get("bytes_limit")
    return describe(mesh) + (f", {memory / 2**30:.1f} GiB each" if memory else "")


def bfloat16() -> str:
    """Sums of small integers are exact in float32, so a device that adds in fewer bits, or wrongly, shows."""
    left, right = np.random.default_rng(0).integers(-16, 17, (2, 256, 256))
    multiply = jax.jit(lambda x, y: jnp.matmul(x, y, preferred_element_type=jnp.float32))
    for device in jax.local_devices():
        product = multiply(*jax.device_put([x.astype(jnp.bfloat16) for x in (left, right)], device))
        if error := np.abs(np.asarray(product) - left @ right).max():
            raise BertjaxError(f"a matmul on {device} is off by {error:g}; set compute.dtype=float32")
    return "a matmul is exact on every device"


def kernels() -> str:
    from bertjax.nn.kernels.check import check_kernels  # Pallas is slow to import

    problems = check_kernels(jax.local_devices()[0])
    if failed := [f"{name}: {problem}" for name, problem in problems.items() if problem]:
        raise BertjaxError("; ".join(failed))
    return f"as XLA's attention: {', '.join(problems)}" if problems else "this device uses none"


def folder_for(run: RunConfig) -> Path:
    """The output, or the nearest folder above it that exists, so that a check leaves none behind."""
    output = storage.as_path(run.output or ".")
    if storage.is_remote(output):
        return output
    return next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())


def writing(run: RunConfig, name: str) -> str:
    with file_errors("write", storage.as_path(run.output or ".")):
        folder, content = folder_for(run), name.encode()
        storage.write_bytes(folder / name, content)
        if storage.read_range(folder / name, 0, len(content)) != content:
            raise BertjaxError(f"a file in {folder} came back changed")
    return f"wrote and read a file in {folder}" + ("" if run.output else ", as output is not set")


def sharing(run: RunConfig, names: Sequence[str]) -> str:
    if unseen := [host for host, name in enumerate(names) if not (folder_for(run) / name).exists()]:
        remedy = "set output to a gs:// path, or to a disk that all hosts share"
        raise BertjaxError(f"{run.output} does not show what host {some(unseen)} wrote; {remedy}")
    return "every host sees the others' files"


def collective(run: RunConfig) -> str:
    """The reduction and the gather that a step's gradients and weights go through."""
    mesh = _mesh(run)
    values = np.random.default_rng(0).integers(256, size=(mesh.size, 8 * mesh.shape[SHARD], 512)).astype(np.float32)
    partition = sharding.split(values.shape[1:], mesh.shape[SHARD])

    @sharding.per_device(AXES)
    def total(own: jax.Array) -> jax.Array:
        return sharding.gather(sharding.reduce(own[0], partition), partition)[None]

    mapped = jax.shard_map(total, mesh=mesh, in_specs=BY_ROWS, out_specs=BY_ROWS, check_vma=False)
    for shard in jax.jit(mapped)(transfer.place_copy(values, on(mesh, BY_ROWS))).addressable_shards:
        if not np.array_equal(shard.data[0], values.sum(0)):
            raise BertjaxError(f"the sum over all devices is wrong on {shard.device}")
    return f"a sum over {describe(mesh)} is exact"


def reference_step(run: RunConfig) -> str:
    from bertjax.planning import report, timing  # late, so that a library that does not import fails only this
    from bertjax.training.build import build_run

    mesh = _mesh(run)
    rows, steps = (2, 2) if first_device(mesh).platform == "cpu" else (64, 20)
    reference = read_run_config(
        _REFERENCE, {"train.batch_size": rows * mesh.size, "train.sharding": run.train.sharding}
    )
    built = build_run(dataclasses.replace(reference, compute=run.compute), mesh, synthetic=True)
    with cpu.reusing_memory(mesh):
        state = built.step.init(built.start.initial_params())
        figures = timing.time_steps(built.step, state, built.batch_at, steps, None)
    if not figures["finite"]:
        raise BertjaxError(f"the loss or a gradient is not finite: {report.describe_step(figures)}")
    return report.describe_step(figures)


def _mesh(run: RunConfig) -> Mesh:
    """Of whatever devices there are, so that the wrong kind fails only its own check."""
    return make_mesh(devices(), run.train.shards)
