"""What `bertjax bench` does."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, status
from bertjax.core.batch import Batch
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig
from bertjax.data.ragged import round_up
from bertjax.parallel import cluster, cpu, hosts
from bertjax.parallel.devices import devices
from bertjax.parallel.mesh import describe, first_device, grid_for, make_mesh
from bertjax.planning import choices
from bertjax.planning.chips import Slice, chip_of
from bertjax.planning.dry_run import dry_run, known_steps, sample_of
from bertjax.planning.estimate import estimate
from bertjax.planning.forward import Forward
from bertjax.planning.timing import time_steps, whole_shapes
from bertjax.planning.tuning import Keys, Search, Timer
from bertjax.training.task_step import TaskStep


def bench_run(config: RunConfig, steps: int, trace: str | None = None) -> dict[str, Any]:
    with mesh_for(config) as mesh:
        run = dry_run(config, mesh)
        with _timing(mesh, steps, trace) as folder:
            figures = time_steps(run.step, run.step.init(run.start.initial_params()), run.batch_at, steps, folder)
        figures["estimate"] = None
        try:
            figures["estimate"] = estimate_for(run.step, run.batch_at(0))
        except BertjaxError as error:  # the measurement stands without it
            notice(f"no estimate: {error}")
        return figures


def estimate_for(task_step: TaskStep, batch: Batch) -> dict[str, Any] | None:
    """What `plan` would say of this step on the attached devices, if they are TPUs that it knows."""
    chip = chip_of(first_device(task_step.mesh).device_kind)
    if not chip or task_step.config.parallel == "pmap":
        return None
    return estimate(task_step, whole_shapes(batch, task_step), Slice(chip, (task_step.mesh.size,)))


def bench_forward(run: RunConfig, steps: int, trace: str | None = None) -> dict[str, Any]:
    with mesh_for(run) as mesh:
        forward = Forward.read(run, mesh)
        with _timing(mesh, steps, trace) as folder:
            return forward.time(run.compute, steps, folder)


def tune_run(run: RunConfig, steps: int, time_limit: float, infer: bool = False) -> dict[str, Any]:
    with mesh_for(run) as mesh:
        with hosts.together("reading the model and the data"):
            prepare, config, length = (_forward_timers if infer else _step_timers)(run, mesh)
        start, options = (choices.for_inference if infer else choices.for_training)(run, mesh, config, length)
        hosts.check_same({**start, "--steps": steps, "--time-limit": time_limit, "row length": length})
        search = Search(prepare, math.ceil(steps / choices.LARGEST_CALL) if infer else steps, time_limit)
        with cpu.reusing_memory(mesh):
            return {"devices": describe(mesh), "infer": infer} | search.run(start, options)


def _step_timers(config: RunConfig, mesh: Mesh) -> tuple[Callable[[Keys], Timer], ModelConfig, int]:
    """What makes a timer for any keys, the model, and the longest row. The data is read once."""
    run = dry_run(choices.with_keys(config, {"compute.attention": "xla"}), mesh)  # which always fits
    params = run.start.initial_params()
    sample = sample_of(run.batch_at, known_steps(run))
    largest, length = sample[-1], max(batch.token_ids.shape[1] for batch in sample)

    def prepare(keys: Keys) -> Timer:
        gc.collect()  # a trial that failed may still hold its state
        task_step = run.with_config(choices.with_keys(run.config, keys), mesh).step

        def timer(count: int) -> float:
            # The winner must have room for the largest batch, which may not be among those that are timed.
            task_step.compile_for(task_step.place(largest))
            state, _ = jax.block_until_ready(task_step(task_step.init(params), largest))
            return _seconds(time_steps(task_step, state, run.batch_at, count, None))

        return timer

    return prepare, run.start.featurizer.config, length


def _forward_timers(run: RunConfig, mesh: Mesh) -> tuple[Callable[[Keys], Timer], ModelConfig, int]:
    forward = Forward.read(run, mesh)

    def prepare(keys: Keys) -> Timer:
        compute = choices.with_keys(run, keys).compute
        return lambda count: _seconds(forward.time(compute, count * choices.LARGEST_CALL))  # which fills every call

    length = round_up(int(forward.texts.lengths.max()), grid_for(mesh).length_multiple)
    return prepare, forward.start.featurizer.config, length


def _seconds(figures: dict[str, Any]) -> float:
    return figures["steps"] * figures["step_ms"] / 1000


@contextmanager
def mesh_for(run: RunConfig) -> Iterator[Mesh]:
    with cluster.joined(run.cluster):
        yield make_mesh(devices(run.compute.device), run.train.shards)


@contextmanager
def _timing(mesh: Mesh, steps: int, trace: str | None) -> Iterator[Path | None]:
    status(f"compiling, then timing {steps} steps")
    with cpu.reusing_memory(mesh):
        yield Path(trace) if trace else None
    if trace:
        status(f"wrote a trace to {trace}; open it with XProf or TensorBoard")
