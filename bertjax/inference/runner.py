"""One forward pass over a data set, on all devices, with the results back in the examples' order."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import ComputeConfig
from bertjax.core.schema import Head, Params, with_heads
from bertjax.core.task import Dataset, Readout
from bertjax.nn.bert import Bert
from bertjax.nn.compute import choose_compute
from bertjax.parallel import cpu
from bertjax.parallel.mesh import BY_ROWS, WHOLE, first_device, grid_for, on
from bertjax.parallel.prefetch import prefetch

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
        return jax.device_put(params, on(self.mesh, WHOLE))

    def sweep(self, params: Params, reader: Reader, dataset: Dataset) -> Sweep:
        params = self.place(with_heads(params, reader.heads))
        results: list[Any] = []
        pending: deque[Any] = deque()
        for batch, owners in prefetch(dataset.sweep(grid_for(self.mesh))):
            compute = choose_compute(self.settings, self.config, batch.token_ids.shape[1], first_device(self.mesh))
            bert = Bert(self.config, reader.heads, compute, self.pooling)
            placed = jax.device_put(batch, on(self.mesh, BY_ROWS))
            pending.append((owners, *_compile(bert, reader, self.mesh)(params, placed)))
            if len(pending) > _BATCHES_IN_FLIGHT:
                results.append(_fetch(*pending.popleft()))
        results += [_fetch(*result) for result in pending]

        owners, readout, sums = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
        order = np.argsort(owners)
        means = {name: float(total.sum() / max(weight.sum(), 1e-30)) for name, (total, weight) in sums.items()}
        return Sweep({name: values[order] for name, values in readout.items()}, means)


def weighted(losses: Array, weights: Array) -> Array:
    """Selects as well as multiplies, so that whatever padding computed cannot reach a sum."""
    return jnp.where(weights > 0, losses, 0) * weights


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


def _fetch(owners: np.ndarray, readout: Any, sums: Any) -> Any:
    readout, sums = jax.device_get((readout, sums))
    is_real = owners >= 0
    real = {name: values[is_real] for name, values in readout.items()}
    return owners[is_real], real, jax.tree.map(lambda part: part.astype(np.float64), sums)
