"""One forward pass over a data set, on all devices, with the results back in the examples' order."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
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
from bertjax.data.ragged import round_up
from bertjax.inference.fallback import ForwardPass
from bertjax.inference.weights import rounded
from bertjax.nn.bert import Bert, bert_for
from bertjax.nn.network import Network
from bertjax.parallel import cpu, preemption, sharding, transfer
from bertjax.parallel.mesh import AXES, BY_ROWS, WHOLE, first_device, grid_for, host_count, on
from bertjax.tasks.base import Task, defines
from bertjax.tasks.losses import weighted

_CALLS_IN_FLIGHT = 2
_FETCHED_WHOLE = 2**15  # bytes, which come sooner than another program could pick from them


class Sweep(NamedTuple):
    readout: Readout
    losses: dict[str, float]
    """Each loss's weighted mean over the whole data set"""


class Call(NamedTuple):
    """One batch's results, on their way to the host."""

    places: np.ndarray
    """For each entry, its place in the whole readout, or -1"""
    readout: dict[str, jax.Array]
    sums: dict[str, tuple[jax.Array, jax.Array]]
    """Each device's weighted sum of a loss, and of its weights"""

    def result(self) -> tuple[np.ndarray, Readout, dict[str, Any]]:
        """Waits for it, and leaves out the empty entries."""
        readout, sums = jax.device_get((self.readout, self.sums))
        is_real = self.places >= 0
        totals = {name: np.sum(parts, axis=1, dtype=np.float64) for name, parts in sums.items()}
        return self.places[is_real], {name: values[is_real] for name, values in readout.items()}, totals


@dataclass(frozen=True)
class Runner:
    config: ModelConfig
    settings: ComputeConfig
    mesh: Mesh
    pooling: Pooling = Pooling()

    def place(self, params: Params) -> Params:
        """A whole copy on each device, in the compute dtype. What is placed already stays as it is."""
        return transfer.replicate(rounded(params, self.settings, self.config, first_device(self.mesh)), self.mesh)

    def sweep(self, params: Params, task: Task, dataset: Dataset) -> Sweep:
        """Each host builds its own rows, and all get the whole result."""
        params = self.place(with_heads(params, task.heads))
        results = []
        pending: deque[Call] = deque()
        for batch, places in prefetch(
            dataset.sweep(grid_for(self.mesh, tokens_per_call=self.settings.tokens_per_call))
        ):
            if preemption.is_due():
                raise preemption.Preempted
            pending.append(self.start(params, task, batch, places))
            if len(pending) > _CALLS_IN_FLIGHT:
                results.append(pending.popleft().result())
        all_places, readouts, sums = zip(*results, *(call.result() for call in pending), strict=True)
        totals = jax.tree.map(lambda *parts: np.sum(parts, axis=0), *sums)
        means = {name: float(total / max(weight, 1e-30)) for name, (total, weight) in totals.items()}
        order = np.argsort(np.concatenate(all_places))
        return Sweep(jax.tree.map(lambda *parts: concatenate(parts)[order], *readouts), means)

    def start(self, placed: Params, task: Task, batch: Batch, places: np.ndarray, whole: bool = False) -> Call:
        """Give the devices one batch of a `Dataset.sweep`, without waiting for it. Every host must call it alike.

        `whole` also fetches the empty entries, so that nothing is compiled to pick the others out.
        """
        mesh, length = self.mesh, batch.token_ids.shape[1]
        forward_pass = self.forward_pass(task, length)
        if host_count(mesh) > 1:  # first, so that the devices have the batch to run while the hosts wait for these
            places = transfer.start_fetch(transfer.place_rows(places, mesh), mesh)
        readout, sums = forward_pass(placed, transfer.place_rows(batch, mesh))
        places, readout = (places, readout) if whole else _used_part(np.asarray(places), readout, mesh)
        return Call(places, *transfer.start_fetch((readout, sums), mesh))

    def forward_pass(self, task: Task, length: int) -> ForwardPass:
        """The program for rows of this length, which takes the next attention kernel if one does not compile."""
        device = first_device(self.mesh)
        bert = bert_for(device, length, self.settings, self.config, task.heads, self.pooling, training=False)
        return _forward_pass(bert, task, self.mesh, length)


@functools.lru_cache(maxsize=256)
def _forward_pass(bert: Bert, task: Task, mesh: Mesh, length: int) -> ForwardPass:
    return ForwardPass(bert, length, lambda bert: _compile(bert, task, mesh), mesh)


@functools.lru_cache(maxsize=64)
def _compile(bert: Bert, task: Task, mesh: Mesh) -> Callable[[Params, Batch], Any]:
    @sharding.per_device(AXES)
    def read_batch(params: Params, batch: Batch) -> Any:
        network = Network(bert, has_dropout=False)
        outputs = network.apply(params, batch)
        heads = params.get("heads", {})
        if not batch.weights:
            losses = {}
        elif defines(task, "objective") and not (defines(task, "losses") or defines(task, "compare")):
            losses = task.objective(network, params, batch, jax.random.key(0))
        else:
            losses = task.losses(outputs, batch, heads)
        sums = {
            name: (weighted(values, batch.weights[name]).sum()[None], batch.weights[name].sum()[None])
            for name, values in losses.items()
        }
        return task.readout(outputs, batch, heads), sums

    mapped = jax.shard_map(read_batch, mesh=mesh, in_specs=(WHOLE, BY_ROWS), out_specs=BY_ROWS, check_vma=False)
    return jax.jit(mapped, compiler_options=cpu.compiler_options(mesh))


def _used_part(places: np.ndarray, readout: dict[str, jax.Array], mesh: Mesh) -> tuple[np.ndarray, Any]:
    """The entries that are not empty, picked out on each device by a small program, so the model's keeps its shape."""
    if wrong := [name for name, values in readout.items() if values.shape[: places.ndim] != places.shape]:
        raise BertjaxError(f"the readout {wrong[0]!r} must start with the axes {list(places.shape)}, as its batch does")
    by_device = places.reshape(mesh.size, -1)
    used = max(int((by_device >= 0).sum(1).max()), 4)
    count = round_up(used, 2 ** (used.bit_length() - 2))  # 4, 6, 8, 12, 16, ...
    if count >= by_device.shape[1] or sum(values.nbytes for values in readout.values()) <= _FETCHED_WHOLE:
        return places, readout
    picks = np.argsort(by_device < 0, axis=1, kind="stable")[:, :count].astype(np.int32)
    picked = _picker(mesh, places.ndim)(readout, transfer.place_copy(picks.ravel(), on(mesh, BY_ROWS)))
    return np.take_along_axis(by_device, picks, 1).ravel(), picked


@functools.cache
def _picker(mesh: Mesh, axes: int) -> Callable[[Any, jax.Array], Any]:
    def pick(readout: Any, picks: jax.Array) -> Any:
        return jax.tree.map(lambda values: jax.lax.collapse(values, 0, axes)[picks], readout)

    return jax.jit(jax.shard_map(pick, mesh=mesh, in_specs=BY_ROWS, out_specs=BY_ROWS))


def concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    """A task's own readout may be as long as its rows, which differ between batches. Zeros pad the shorter."""
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1:
        largest = np.max([*shapes], axis=0)
        parts = [np.pad(part, [(0, 0), *((0, more) for more in largest - part.shape[1:])]) for part in parts]
    return np.concatenate(parts)
