"""Real steps, timed."""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from bertjax.core.batch import Batch
from bertjax.parallel.mesh import describe, first_device, host_count
from bertjax.planning import workload
from bertjax.planning.chips import peak_flops
from bertjax.training.loop import feed
from bertjax.training.step import TrainState
from bertjax.training.task_step import TaskStep


def time_steps(
    task_step: TaskStep, state: TrainState, batch_at: Callable[[int], Batch], steps: int, trace: Path | None
) -> dict[str, Any]:
    batches = [batch_at(step) for step in range(steps)]
    for batch in [*{batch.token_ids.shape: batch for batch in batches}.values()] * 2:  # compile and warm every shape
        task_step.compile_for(task_step.place(batch))
        state, _ = jax.block_until_ready(task_step(state, batch))

    metrics: Any = None
    waited, counts = 0.0, []
    with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
        began = asked = time.perf_counter()
        for batch in feed(task_step, batch_at, range(steps)):
            waited += time.perf_counter() - asked
            earlier, (state, metrics) = metrics, task_step(state, batch)
            # One step in flight keeps the device busy. With more, the host would run ahead of it and wait for
            # batches that the device is in no hurry for.
            jax.block_until_ready(earlier)
            counts.append((metrics["tokens"], metrics["capacity"]))
            asked = time.perf_counter()
        jax.block_until_ready(state)
        seconds = time.perf_counter() - began

    device = first_device(task_step.mesh)
    real_tokens, all_tokens = (sum(map(int, column)) for column in zip(*counts, strict=True))
    batches = [whole_shapes(batch, task_step) for batch in batches]
    flops = sum(workload.useful_flops(task_step, batch) for batch in batches) / seconds / task_step.mesh.size
    return {
        "devices": describe(task_step.mesh),
        "workload": workload.describe(task_step, max(batches, key=lambda batch: batch.token_ids.shape[1])),
        "steps": steps,
        "step_ms": 1000 * seconds / steps,
        "tokens_per_second": real_tokens / seconds,
        "real_token_share": real_tokens / all_tokens,
        **use_of(device, flops),
        "input_wait_ms": 1000 * waited / steps,
        "finite": math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]),
    }


def use_of(device: jax.Device, flops: float) -> dict[str, Any]:
    """From the useful FLOP that it does a second."""
    peak = peak_flops(device.device_kind)
    return {
        "tflops_per_device": flops / 1e12,
        "mfu": flops / peak if peak else None,
        "peak_memory_bytes": _peak_memory(device),
    }


def whole_shapes(own: Batch, task_step: TaskStep) -> Batch:
    """The shapes of the batch over all hosts."""
    hosts = host_count(task_step.mesh)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((hosts * len(x), *x.shape[1:]), x.dtype), own)


def _peak_memory(device: jax.Device) -> int | None:
    """The device's; for a CPU, the whole process's."""
    if stats := device.memory_stats():
        return stats.get("peak_bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
