"""`bertjax plan`: estimate whether a run fits a TPU slice, and how long it takes there."""

from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.core.batch import Batch
from bertjax.core.run_config import RunConfig
from bertjax.parallel.mesh import SHARD, make_mesh
from bertjax.planning import offline
from bertjax.planning.chips import Slice, parse_slice
from bertjax.planning.dry_run import dry_run, known_steps, sample_batches
from bertjax.planning.estimate import estimate
from bertjax.training.build import Run
from bertjax.training.task_step import TaskStep


def plan_run(config: RunConfig, slice_name: str, hlo_file: str | None = None) -> dict[str, Any]:
    """Return the estimates for this run on that slice. Call `offline.prepare_process` first."""
    tpu = parse_slice(slice_name)
    if config.train.parallel == "pmap":
        raise BertjaxError("pmap compiles only for attached devices; plan with train.parallel=shard_map")
    run = dry_run(config, make_mesh(offline.devices_of(tpu), config.train.shards))
    steps = known_steps(run)
    batches = sample_batches(run.batch_at, steps)
    largest = batches[-1]

    status(f"compiling for {tpu.name}, which can take a few minutes")
    figures = estimate(run.step, largest, tpu, Path(hlo_file) if hlo_file else None)
    if not figures["fits"]:
        rows_per_chip = len(largest.token_ids) // tpu.chips
        return figures | {"remedy": _remedy(run, rows_per_chip, figures)}

    step_seconds = _mean_step_seconds(run.step, batches, tpu, figures["step_ms"] / 1000)
    real_tokens = float(np.mean([np.count_nonzero(batch.sequence_ids) for batch in batches]))
    return figures | {
        "tokens_per_second": real_tokens / step_seconds,
        "steps": steps,
        "run_seconds": None if steps is None else steps * step_seconds,
    }


def _mean_step_seconds(task_step: TaskStep, batches: list[Batch], tpu: Slice, largest_seconds: float) -> float:
    """Return a bound on the mean time of a step, for batches that are sorted by size.

    The largest batch bounds a step's time, but far too loosely if it is that of a rare long text.
    """
    median = batches[len(batches) // 2]
    if median.token_ids.shape[1] >= batches[-1].token_ids.shape[1]:
        return largest_seconds
    median_seconds = estimate(task_step, median, tpu)["step_ms"] / 1000
    is_small = [batch.token_ids.size <= median.token_ids.size for batch in batches]
    return float(np.where(is_small, median_seconds, largest_seconds).mean())


def _remedy(run: Run, rows_per_chip: int, figures: dict[str, Any]) -> str:
    """Say how to make the step fit. Accumulation comes first, as it changes no result and costs little time."""
    config = run.config
    times_capacity = (figures["hbm_bytes"] or 0) / figures["hbm_capacity_bytes"]
    least = config.train.accumulation * max(2, 1.2 * times_capacity)
    accumulations = [count for count in range(2, rows_per_chip + 1) if count >= least and rows_per_chip % count == 0]
    options = []
    if accumulations:
        options.append(f"set train.accumulation={accumulations[0]}")
    if not (config.compute.remat or config.compute.scan):  # a scan recomputes already
        options.append("set compute.remat=true")
    if run.mesh.shape[SHARD] > 1 and config.train.sharding in ("replicated", "optimizer"):
        options.append("set train.sharding=fsdp")
    options.append("lower train.batch_size")
    return ", or ".join(options)
