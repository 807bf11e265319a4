"""One forward pass over a data set, on all devices, with the results back in the examples' order."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError
from bertjax.base.prefetch import prefetch
from bertjax.core.batch import Batch
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import ComputeConfig
from bertjax.core.schema import Params, with_heads
from bertjax.core.task import Dataset, Readout
from bertjax.nn.bert import Bert, bert_for
from bertjax.parallel import cpu, preemption, sharding, transfer
from bertjax.parallel.mesh import AXES, BY_ROWS, WHOLE, first_device, grid_for, host_count
from bertjax.tasks.base import Task
from bertjax.training.objective import weighted

_BATCHES_IN_FLIGHT = 2


class Sweep(NamedTuple):
    readout: Readout
    losses: dict[str, float]
    """Each loss's weighted mean over the whole data set"""


@dataclass(frozen=True)
class Runner:
    config: ModelConfig
    settings: ComputeConfig
    mesh: Mesh
    pooling: Pooling = Pooling()

    def place(self, params: Params) -> Params:
        """A whole copy on each device."""
        return transfer.replicate(params, self.mesh)

    def sweep(self, params: Params, task: Task, dataset: Dataset) -> Sweep:
        """Each host builds its own rows, and all get the whole result."""
        params = self.place(with_heads(params, task.heads))
        results: list[Any] = []
        pending: deque[Any] = deque()
        for batch, owners in prefetch(dataset.sweep(grid_for(self.mesh))):
            if preemption.is_due():
                raise preemption.Preempted
            length = batch.token_ids.shape[1]
            bert = bert_for(first_device(self.mesh), length, self.settings, self.config, task.heads, self.pooling)
            placed = transfer.place_rows(batch, self.mesh)
            if host_count(self.mesh) > 1:
                owners = transfer.place_rows(owners, self.mesh)
            pending.append((owners, *_compile(bert, task, self.mesh)(params, placed)))
            if len(pending) > _BATCHES_IN_FLIGHT:
                results.append(_real_part(*transfer.fetch(pending.popleft(), self.mesh)))
        results += [_real_part(*transfer.fetch(result, self.mesh)) for result in pending]

        owners, readout, sums = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
        order = np.argsort(owners)
        means = {name: float(total.sum() / max(weight.sum(), 1e-30)) for name, (total, weight) in sums.items()}
        return Sweep({name: values[order] for name, values in readout.items()}, means)


@functools.lru_cache(maxsize=64)
def _compile(bert: Bert, task: Task, mesh: Mesh) -> Callable[[Params, Batch], Any]:
    @sharding.per_device(AXES)
    def read_batch(params: Params, batch: Batch) -> Any:
        outputs: Any = bert.apply({"params": params}, batch)
        heads = params.get("heads", {})
        sums = {
            name: (weighted(losses, batch.weights[name]).sum()[None], batch.weights[name].sum()[None])
            for name, losses in (task.losses(outputs, batch, heads) if batch.weights else {}).items()
        }
        return task.readout(outputs, batch, heads), sums

    mapped = jax.shard_map(read_batch, mesh=mesh, in_specs=(WHOLE, BY_ROWS), out_specs=BY_ROWS, check_vma=False)
    return jax.jit(mapped, compiler_options=cpu.compiler_options(mesh))


def _real_part(owners: np.ndarray, readout: Any, sums: Any) -> Any:
    is_real = owners >= 0
    if wrong := [name for name, values in readout.items() if values.shape[: owners.ndim] != owners.shape]:
        raise BertjaxError(f"the readout {wrong[0]!r} must start with the axes {list(owners.shape)}, as its batch does")
    real = {name: values[is_real] for name, values in readout.items()}
    return owners[is_real], real, jax.tree.map(lambda part: part.astype(np.float64), sums)
