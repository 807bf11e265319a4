"""One forward pass over a data set, on all devices, with the results back in the examples' order."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.base.prefetch import prefetch
from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import ComputeConfig
from bertjax.core.schema import Head, Params, with_heads
from bertjax.core.task import Dataset, Readout
from bertjax.nn.bert import Bert
from bertjax.nn.compute import choose_compute
from bertjax.parallel import cpu, preemption, transfer
from bertjax.parallel.mesh import BY_ROWS, WHOLE, first_device, grid_for, host_count
from bertjax.training.step import weighted

_BATCHES_IN_FLIGHT = 2


class Reader(Protocol):
    """The part of a task that runs on the device."""

    def __hash__(self) -> int: ...

    @property
    def heads(self) -> tuple[Head, ...]: ...

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]: ...

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]: ...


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

    def sweep(self, params: Params, reader: Reader, dataset: Dataset) -> Sweep:
        """Each host builds its own rows, and all get the whole result."""
        params = self.place(with_heads(params, reader.heads))
        results: list[Any] = []
        pending: deque[Any] = deque()
        for batch, owners in prefetch(dataset.sweep(grid_for(self.mesh))):
            if preemption.is_due():
                raise preemption.Preempted
            compute = choose_compute(self.settings, self.config, batch.token_ids.shape[1], first_device(self.mesh))
            bert = Bert(self.config, reader.heads, compute, self.pooling)
            placed = transfer.place_rows(batch, self.mesh)
            if host_count(self.mesh) > 1:
                owners = transfer.place_rows(owners, self.mesh)
            pending.append((owners, *_compile(bert, reader, self.mesh)(params, placed)))
            if len(pending) > _BATCHES_IN_FLIGHT:
                results.append(_real_part(*transfer.fetch(pending.popleft(), self.mesh)))
        results += [_real_part(*transfer.fetch(result, self.mesh)) for result in pending]

        owners, readout, sums = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
        order = np.argsort(owners)
        means = {name: float(total.sum() / max(weight.sum(), 1e-30)) for name, (total, weight) in sums.items()}
        return Sweep({name: values[order] for name, values in readout.items()}, means)


@functools.lru_cache(maxsize=64)
def _compile(bert: Bert, reader: Reader, mesh: Mesh) -> Callable[[Params, Batch], Any]:
    def read_batch(params: Params, batch: Batch) -> Any:
        outputs: Any = bert.apply({"params": params}, batch)
        heads = params.get("heads", {})
        sums = {
            name: (weighted(losses, batch.weights[name]).sum()[None], batch.weights[name].sum()[None])
            for name, losses in (reader.losses(outputs, batch, heads) if batch.weights else {}).items()
        }
        return reader.readout(outputs, batch, heads), sums

    mapped = jax.shard_map(read_batch, mesh=mesh, in_specs=(WHOLE, BY_ROWS), out_specs=BY_ROWS, check_vma=False)
    return jax.jit(mapped, compiler_options=cpu.compiler_options(mesh))


def _real_part(owners: np.ndarray, readout: Any, sums: Any) -> Any:
    is_real = owners >= 0
    real = {name: values[is_real] for name, values in readout.items()}
    return owners[is_real], real, jax.tree.map(lambda part: part.astype(np.float64), sums)
