"""Real steps, timed."""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from bertjax.core.batch import Batch
from bertjax.parallel.mesh import describe, first_device
from bertjax.planning import workload
from bertjax.planning.chips import peak_flops
from bertjax.training.loop import feed
from bertjax.training.step import State, Trainer


def time_steps(
    trainer: Trainer, state: State, batch_at: Callable[[int], Batch], steps: int, trace: Path | None
) -> dict[str, Any]:
    batches = [batch_at(step) for step in range(steps)]
    for batch in [*{batch.token_ids.shape: batch for batch in batches}.values()] * 2:  # compile and warm every shape
        state, _ = jax.block_until_ready(trainer.step(state, trainer.place(batch)))

    waited, real_tokens, all_tokens, metrics = 0.0, 0, 0, None
    with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
        began = asked = time.perf_counter()
        for fed in feed(trainer, batch_at, range(steps)):
            waited += time.perf_counter() - asked
            earlier, (state, metrics) = metrics, trainer.step(state, fed.batch)
            # One step in flight keeps the device busy. With more, the host would run ahead of it and wait for
            # batches that the device is in no hurry for.
            jax.block_until_ready(earlier)
            real_tokens, all_tokens = real_tokens + fed.real_tokens, all_tokens + fed.all_tokens
            asked = time.perf_counter()
        jax.block_until_ready(state)
        seconds = time.perf_counter() - began

    device = first_device(trainer.mesh)
    flops = sum(workload.useful_flops(trainer, batch) for batch in batches) / seconds / trainer.mesh.size
    peak = peak_flops(device.device_kind)
    return {
        "devices": describe(trainer.mesh),
        "workload": workload.describe(trainer, batches[0]),
        "steps": steps,
        "step_ms": 1000 * seconds / steps,
        "tokens_per_second": real_tokens / seconds,
        "real_token_share": real_tokens / all_tokens,
        "tflops_per_device": flops / 1e12,
        "mfu": flops / peak if peak else None,
        "peak_memory_bytes": _peak_memory(device),
        "input_wait_ms": 1000 * waited / steps,
    }


def _peak_memory(device: jax.Device) -> int | None:
    """The device's; for a CPU, the whole process's."""
    if stats := device.memory_stats():
        return stats.get("peak_bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
