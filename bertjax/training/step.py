"""The training step: one per-device gradient function, and an Optax update outside it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Batch
from bertjax.core.run_config import TrainConfig
from bertjax.core.schema import Params, flatten, schema, unflatten
from bertjax.nn.bert import Bert
from bertjax.nn.dropout import derive
from bertjax.parallel import cpu, sharding, transfer
from bertjax.parallel.mesh import AXES, BY_ROWS, REPLICA, SHARD, WHOLE, host_count, on
from bertjax.training.optimizer import make_optimizer, make_schedule, trainable_specs

Metrics = dict[str, Array]


class State(NamedTuple):
    """All that a run needs to go on, and all that a checkpoint stores. The moments cover the trainable parameters."""

    step: Array
    params: Params
    mu: Params
    nu: Params


class Trainer:
    """The compiled step of one model, task and mesh: `state, metrics = trainer.step(state, trainer.place(batch))`."""

    def __init__(self, bert: Bert, task: Any, train: TrainConfig, steps: int, mesh: Mesh) -> None:
        self.bert, self.task, self.train, self.mesh = bert, task, train, mesh
        self._specs = schema(bert.config, bert.heads)
        self._trainable = trainable_specs(bert.config, bert.heads, train)
        self._optimizer = make_optimizer(train, steps, self._trainable, bert.config.num_layers)
        self._schedule = make_schedule(train, steps)

        mode = train.sharding if train.sharding != "auto" else "replicated" if train.parallel == "pmap" else "fsdp"
        parts = {name: sharding.split(spec, mesh.shape[SHARD]) for name, spec in self._specs.items()}
        self._param_parts = {name: parts[name] if mode == "fsdp" else WHOLE for name in self._specs}
        self._moment_parts = {name: WHOLE if mode == "replicated" else parts[name] for name in self._trainable}
        moments = unflatten(self._moment_parts)
        parts_of_state = State(WHOLE, unflatten(self._param_parts), moments, moments)  # type: ignore[arg-type]
        self.shardings = jax.tree.map(functools.partial(on, mesh), parts_of_state)

        self.step: Any = self._pmap_step() if train.parallel == "pmap" else self._shard_map_step()

    def abstract_state(self) -> State:
        """The state's shapes and shardings, to restore into or compile for."""
        params, moments = (
            unflatten({name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in specs.items()})
            for specs in (self._specs, self._trainable)
        )
        shapes: Any = State(jax.ShapeDtypeStruct((), jnp.int32), params, moments, moments)  # type: ignore[arg-type]
        return jax.tree.map(lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), shapes, self.shardings)

    def initial_state(self, params: Params) -> State:
        def zeros() -> Params:
            return unflatten({name: np.zeros(spec.shape, np.float32) for name, spec in self._trainable.items()})

        state = State(np.int32(0), params, zeros(), zeros())  # type: ignore[arg-type]
        return jax.tree.map(transfer.place_copy, state, self.shardings)

    def place(self, batch: Batch) -> Batch:
        if self.train.parallel == "pmap":  # pmap does its own placing
            return jax.tree.map(lambda x: x.reshape(self.mesh.size, -1, *x.shape[1:]), batch)
        return transfer.place_rows(batch, self.mesh)

    def device_gradients(
        self, params: Params, batch: Batch, step: Array, axes: tuple[str, ...]
    ) -> tuple[Params, Metrics]:
        """On each device, from its rows: its part of the whole batch's gradient, and the whole batch's losses."""
        # Weights do not depend on the model, so each loss is divided once, by its total over all devices and
        # microbatches. Averaging means instead would favour the pieces with few targets.
        totals = jax.lax.psum({name: weights.sum() for name, weights in batch.weights.items()}, axes)
        whole = {
            name: sharding.gather(part.astype(self._travel_dtype(name)), self._param_parts[name])
            for name, part in flatten(params).items()
        }
        trainable = {name: whole[name] for name in self._trainable}
        seed = derive(derive(derive(jnp.uint32(0), np.uint32(self.train.seed)), step), jax.lax.axis_index(axes))

        def objective(trainable: Params, rows: Batch, index: Array | int) -> tuple[Any, Metrics]:
            tree = unflatten(whole | trainable)
            outputs: Any = self.bert.apply({"params": tree}, rows, derive(seed, index))
            losses = {
                name: weighted(values, rows.weights[name]).sum() / jnp.where(totals[name] > 0, totals[name], 1)
                for name, values in self.task.losses(outputs, rows, tree.get("heads", {})).items()
            }
            return optax.tree.sum(losses), losses

        gradients = functools.partial(jax.grad(objective, has_aux=True), trainable)
        grads, losses = _accumulate(gradients, batch, self.train.accumulation)
        grads = {
            name: sharding.reduce(grad.astype(self._travel_dtype(name)), self._moment_parts[name], axes)
            for name, grad in grads.items()
        }
        losses, tokens = jax.lax.psum((losses, jnp.count_nonzero(batch.sequence_ids)), axes)
        parts = {f"{name}_loss": loss for name, loss in losses.items()} if len(losses) > 1 else {}
        counts = {"targets": sum(totals.values()), "tokens": tokens}
        return unflatten(grads), {"loss": sum(losses.values()), **parts, **counts}

    def _travel_dtype(self, name: str) -> str:
        """The encoder rounds its matrices to the compute dtype anyway, so they and their gradients travel in it."""
        is_rounded = name.startswith("encoder/") and self._specs[name].role in ("kernel", "embedding")
        return self.bert.compute.dtype if is_rounded else "float32"

    @jax.named_scope("optimizer")
    def _update(self, state: State, grads: Params, metrics: Metrics) -> tuple[State, Metrics]:
        grads = jax.tree.map(lambda grad: grad.astype(jnp.float32), grads)
        params = flatten(state.params)
        trainable = unflatten({name: params[name] for name in self._trainable})
        # Optax's own state is rebuilt around ours, so that checkpoints do not depend on how the chain is put together.
        moments = optax.tree.set(self._optimizer.init(trainable), count=state.step, mu=state.mu, nu=state.nu)
        updates, moments = self._optimizer.update(grads, moments, trainable)
        params |= flatten(optax.apply_updates(trainable, updates))  # type: ignore[arg-type]
        metrics = metrics | {"grad_norm": optax.tree.norm(grads), "learning_rate": self._schedule(state.step)}
        mu, nu = optax.tree.get(moments, "mu"), optax.tree.get(moments, "nu")
        return State(state.step + 1, unflatten(params), mu, nu), metrics

    def _jit(self, function: Callable[..., tuple[State, Metrics]]) -> Callable[..., tuple[State, Metrics]]:
        shardings, options = (self.shardings, on(self.mesh, WHOLE)), cpu.compiler_options(self.mesh)
        return jax.jit(function, donate_argnums=0, out_shardings=shardings, compiler_options=options)

    def _shard_map_step(self) -> Callable[[State, Batch], tuple[State, Metrics]]:
        gradients = jax.shard_map(
            functools.partial(self.device_gradients, axes=AXES),
            mesh=self.mesh,
            in_specs=(unflatten(self._param_parts), BY_ROWS, WHOLE),
            out_specs=(unflatten(self._moment_parts), WHOLE),
            check_vma=False,  # gradients stay local until `sharding.reduce`
        )

        def train_step(state: State, batch: Batch) -> tuple[State, Metrics]:
            return self._update(state, *gradients(state.params, batch, state.step))

        return self._jit(train_step)

    def _pmap_step(self) -> Callable[[State, Batch], tuple[State, Metrics]]:
        if host_count(self.mesh) > 1:
            raise BertjaxError("train.parallel=pmap runs on one host; on several, use shard_map")
        gradients = jax.pmap(
            functools.partial(self.device_gradients, axes=(REPLICA,)),
            REPLICA,
            in_axes=(None, 0, None),
            out_axes=None,
            devices=list(self.mesh.devices.flat),
        )
        update = self._jit(self._update)

        def train_step(state: State, batch: Batch) -> tuple[State, Metrics]:
            return update(state, *jax.device_put(gradients(state.params, batch, state.step), on(self.mesh, WHOLE)))

        return train_step


def _accumulate(function: Callable[[Batch, Any], Any], batch: Batch, pieces: int) -> Any:
    """The float32 sum of `function(rows, index)` over equal pieces of the batch."""
    if pieces == 1:
        return function(batch, 0)
    split = jax.tree.map(lambda x: x.reshape(pieces, -1, *x.shape[1:]), batch)
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split), 0)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), shapes)

    def add(total: Any, piece: tuple[Batch, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*piece)), None

    return jax.lax.scan(add, zeros, (split, jnp.arange(pieces)))[0]


def weighted(losses: Array, weights: Array) -> Array:
    """Selects as well as multiplies, so that whatever padding computed cannot reach a sum."""
    return jnp.where(weights > 0, losses, 0) * weights
