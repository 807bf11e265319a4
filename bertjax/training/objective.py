"""From what a loss function gives for some rows to their share of the whole batch's loss."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.base.errors import BertjaxError, some
from bertjax.core.batch import Array, Batch
from bertjax.tasks.losses import weighted

Metrics = dict[str, Array]
LossFn = Callable[[Any, Any, Array], Any]


def total_weights(batch: Any, axes: tuple[str, ...]) -> Metrics:
    """Return each loss's total weight over all devices.

    Averaging means, in place of dividing once by these, would favour the pieces with few targets.
    """
    weights = batch.weights if isinstance(batch, Batch) else {}
    return jax.lax.psum({name: values.sum() for name, values in weights.items()}, axes)


def shares_of(result: Any, rows: Any, totals: Metrics, pieces: int) -> tuple[Metrics, Metrics]:
    """Return one piece's share of each loss and metric, such that summing over all the pieces gives means."""
    losses, others = result if isinstance(result, tuple) else (result, {})
    if not isinstance(losses, Mapping):
        losses = {next(iter(totals)) if len(totals) == 1 else "loss": losses}

    def share(name: str, values: Array) -> Array:
        if name in totals:
            return weighted(values, rows.weights[name]).sum() / jnp.where(totals[name] > 0, totals[name], 1)
        if isinstance(rows, Batch) and (totals or jnp.ndim(values)):  # a plain mean would count the padding
            raise BertjaxError(f"the batch has no weights for the loss {name!r}; it has {some(totals) or 'none'}")
        return jnp.mean(values) / pieces

    shares = {name: share(name, values) for name, values in losses.items()}
    return shares, {name: share(_weights_for(name, totals), values) for name, values in others.items()}


def _weights_for(metric: str, totals: Metrics) -> str:
    """A metric counts as the loss of its name does, or else as the first."""
    return metric if metric in totals else next(iter(totals), metric)


def accumulate(function: Callable[[Any, Array], Any], batch: Any, pieces: int) -> Any:
    """Return the float32 sum of `function(rows, index)` over equal pieces of the batch."""
    if pieces == 1:
        return function(batch, 0)
    split = _split(batch, pieces)
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split), 0)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), shapes)

    def add(total: Any, piece: tuple[Any, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*piece)), None

    return jax.lax.scan(add, zeros, (split, jnp.arange(pieces)))[0]


def grad_cache(
    encode: Callable[[Any, Any, Array], Array],
    objective: Callable[[Array], tuple[Array, Any]],
    params: Any,
    batch: Any,
    pieces: int,
) -> tuple[Any, Any]:
    """Return the gradient of an objective of all the rows' vectors, in the memory of one piece (Gao et al. 2021).

    `encode(params, rows, index)` runs twice for each piece, and draws the same dropout from the same index.
    """
    vectors = jax.lax.map(lambda piece: encode(params, *piece), (_split(batch, pieces), jnp.arange(pieces)))
    cotangents, shares = jax.grad(objective, has_aux=True)(jax.lax.collapse(vectors, 0, 2))

    def pull_back(piece: tuple[Any, Array], index: Array) -> Any:
        rows, cotangent = piece
        return jax.vjp(lambda params: encode(params, rows, index), params)[1](cotangent)[0]

    return accumulate(pull_back, (batch, cotangents), pieces), shares


def _split(batch: Any, pieces: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(pieces, -1, *x.shape[1:]), batch)
