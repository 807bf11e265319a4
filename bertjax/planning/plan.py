"""What `bertjax plan` does."""

from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.core.run_config import RunConfig
from bertjax.parallel.mesh import make_mesh
from bertjax.planning import offline
from bertjax.planning.chips import parse_slice
from bertjax.planning.dry_run import dry_run, known_steps, sample_of
from bertjax.planning.estimate import estimate


def plan_run(run: RunConfig, slice_name: str, hlo_file: str | None = None) -> dict[str, Any]:
    """Estimates for this run on that slice. Call `offline.prepare_process` first."""
    tpu = parse_slice(slice_name)
    if run.train.parallel == "pmap":
        raise BertjaxError("pmap compiles only for attached devices; plan with train.parallel=shard_map")
    planned = dry_run(run, make_mesh(offline.devices_of(tpu), run.train.shards))
    task_step = planned.step
    steps = known_steps(planned)
    sample = sample_of(planned.batch_at, steps)
    batch = sample[-1]
    status(f"compiling for {tpu.name}, which can take a few minutes")
    figures = estimate(task_step, batch, tpu, Path(hlo_file) if hlo_file else None)
    if not figures["fits"]:
        return figures | {"remedy": _remedy(run, len(batch.token_ids) // tpu.chips, figures)}
    # The largest batch bounds a step's time, but far too loosely if it is that of a rare long text.
    usual, seconds = sample[len(sample) // 2].token_ids, figures["step_ms"] / 1000
    if usual.shape[1] < batch.token_ids.shape[1]:
        usual_seconds = estimate(task_step, sample[len(sample) // 2], tpu)["step_ms"] / 1000
        seconds = float(np.mean([usual_seconds if one.token_ids.size <= usual.size else seconds for one in sample]))
    real_tokens = float(np.mean([np.count_nonzero(one.sequence_ids) for one in sample]))
    return figures | {
        "tokens_per_second": real_tokens / seconds,
        "steps": steps,
        "run_seconds": steps and steps * seconds,
    }


def _remedy(run: RunConfig, rows_per_chip: int, figures: dict[str, Any]) -> str:
    """Accumulation comes first, as it changes no result and costs little time."""
    over = (figures["hbm_bytes"] or 0) / figures["hbm_capacity_bytes"]
    least = run.train.accumulation * max(2, 1.2 * over)
    pieces = next((n for n in range(2, rows_per_chip + 1) if n >= least and rows_per_chip % n == 0), None)
    options = [f"set train.accumulation={pieces}"] if pieces else []
    options += [] if run.compute.remat else ["set compute.remat=true"]
    options += ["set train.sharding=fsdp"] if run.train.sharding in ("replicated", "optimizer") else []
    return ", or ".join([*options, "lower train.batch_size"])
