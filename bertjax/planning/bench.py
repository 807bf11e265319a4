"""What `bertjax bench` does."""

from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, status
from bertjax.core.run_config import RunConfig
from bertjax.parallel import cluster, cpu
from bertjax.parallel.devices import devices
from bertjax.parallel.mesh import first_device, make_mesh
from bertjax.planning.chips import Slice, chip_of
from bertjax.planning.dry_run import rehearse
from bertjax.planning.estimate import estimate
from bertjax.planning.timing import time_steps, whole_shapes


def bench_run(run: RunConfig, steps: int, trace: str | None = None) -> dict[str, Any]:
    if steps < 1:
        raise BertjaxError(f"--steps must be at least 1, not {steps}")
    with cluster.joined(run.cluster):
        return _bench(run, steps, trace)


def _bench(run: RunConfig, steps: int, trace: str | None) -> dict[str, Any]:
    mesh = make_mesh(devices(run.compute.device), run.train.shards)
    setup, trainer, batch_at, _ = rehearse(run, mesh)
    status(f"compiling, then timing {steps} steps")
    state = trainer.initial_state(setup.initial_params())
    with cpu.reusing_memory(mesh):
        figures = time_steps(trainer, state, batch_at, steps, Path(trace) if trace else None) | {"estimate": None}
    if trace:
        status(f"wrote a trace to {trace}; open it with XProf or TensorBoard")
    if (chip := chip_of(first_device(mesh).device_kind)) and run.train.parallel != "pmap":
        try:
            figures["estimate"] = estimate(trainer, whole_shapes(batch_at(0), trainer), Slice(chip, (mesh.size,)))
        except BertjaxError as error:  # the measurement stands without it
            notice(f"no estimate: {error}")
    return figures
