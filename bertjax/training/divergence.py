"""Telling a run that has blown up, yet is still finite, from one that has met a hard batch.

A loss alone cannot, as one outlier raises it a thousandfold. It also comes a step late: it is that of the weights
before their update. So the weights' size decides with it. A trained encoder's matrices have an RMS of about 0.05.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.schema import Params

_LARGE_ENCODER, _HOPELESS_ENCODER = 1.0, 30.0
_LARGE_HEAD = 100.0  # a regressor's grows with its targets
_HIGH_LOSS = 3.0
TRIAL_STEPS = 100
"""So many normal losses in a row show that large weights are sound"""


class Sizes(NamedTuple):
    """The largest RMS of any matrix."""

    encoder: float
    heads: float

    @property
    def are_large(self) -> bool:
        return self.encoder > _LARGE_ENCODER or self.heads > _LARGE_HEAD

    @property
    def are_hopeless(self) -> bool:
        return self.encoder > _HOPELESS_ENCODER


def measure(params: Params) -> Sizes:
    return Sizes(*map(float, _largest([params.get(part) for part in Sizes._fields])))


def is_high(loss: float, first_loss: float | None) -> bool:
    return first_loss is not None and loss > _HIGH_LOSS * max(abs(first_loss), 1)


@jax.jit
def _largest(parts: list[Params | None]) -> list[jax.Array]:
    squares = ([jnp.square(x).mean() for x in jax.tree.leaves(part) if x.ndim > 1 and x.size] for part in parts)
    return [jnp.sqrt(jnp.array([0.0, *means]).max()) for means in squares]
