"""Telling a run that has blown up, yet is still finite, from one that has met a hard batch.

A loss alone cannot, as one outlier raises it a thousandfold. It also comes a step late: it is that of the weights
before their update. So the weights' size decides with it. A trained encoder's matrices have an RMS of about 0.05.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.batch import Array
from bertjax.core.schema import Params
from bertjax.training.step import TrainState

_LARGE_ENCODER = 1.0
_HOPELESS_ENCODER = 30.0
_LARGE_HEAD = 100.0  # a regressor's grows with its targets
_HIGH_LOSS = 3.0
TRIAL_STEPS = 100
"""So many normal losses in a row show that large weights are sound."""


class Health(NamedTuple):
    """Whether a whole state is finite, and the largest RMS of any matrix among its weights."""

    is_finite: Array
    encoder: Array
    heads: Array

    @property
    def is_large(self) -> bool:
        return self.encoder > _LARGE_ENCODER or self.heads > _LARGE_HEAD

    @property
    def is_hopeless(self) -> bool:
        return self.encoder > _HOPELESS_ENCODER


@jax.jit
def examine(state: TrainState) -> Health:
    floats = [leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    # An optimizer may keep an infinite scalar on purpose, such as its best loss so far.
    is_finite = jnp.stack([jnp.isfinite(x).all() if x.ndim else ~jnp.isnan(x) for x in floats]).all()
    return Health(is_finite, _largest_rms(state.params.get("encoder")), _largest_rms(state.params.get("heads")))


def is_high(loss: float, first_loss: float | None) -> bool:
    return first_loss is not None and loss > _HIGH_LOSS * max(abs(first_loss), 1)


def _largest_rms(params: Params | None) -> Array:
    squares = [jnp.square(x).mean() for x in jax.tree.leaves(params) if x.ndim > 1 and x.size]
    return jnp.sqrt(jnp.array([0.0, *squares]).max())
