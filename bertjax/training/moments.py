"""Two changes to an optimizer that keeps moments: half the memory for them, and StableAdamW's clipping."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bertjax.core.batch import Array

_GOLDEN_STRIDE = 40503  # 2**16 over the golden ratio


def in_bfloat16(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Keep `mu` and `nu` in bfloat16 between updates, which are computed in float32."""

    def init(params: Any) -> Any:
        return _map_moments(lambda x: x.astype(jnp.bfloat16), inner.init(params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(grads, _map_moments(lambda x: x.astype(jnp.float32), state), params)
        return updates, _map_moments(functools.partial(_dithered, step=state.count), state)

    return optax.GradientTransformation(init, update)


def with_update_clipping(
    adam: optax.GradientTransformation, decay: optax.GradientTransformation, beta2: float, epsilon: float
) -> optax.GradientTransformation:
    """StableAdamW (Wortsman et al. 2023): a tensor slows down while its gradient outgrows its second moment."""

    def clipped(update: Array, grad: Array, second_moment: Array) -> Array:
        rms = jnp.sqrt(jnp.mean(jnp.square(grad) / jnp.maximum(second_moment, epsilon**2)))
        return update / jnp.maximum(rms, 1)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = adam.update(grads, state, params)
        updates, _ = decay.update(updates, decay.init(params), params)
        return jax.tree.map(clipped, updates, grads, optax.tree.bias_correction(state.nu, beta2, state.count)), state

    return optax.GradientTransformation(adam.init, update)


def _dithered(x: Array, step: Array) -> Array:
    """Round to bfloat16, up or down, so that over the steps it is right on average.

    Rounding to nearest loses every change under 0.2%, and with beta2 = 0.999 a second moment falls by at most 0.1%.
    The threshold depends on the step alone, so it costs no random bits and is the same on any devices.
    """
    dither = (step.astype(jnp.uint32) * _GOLDEN_STRIDE) & 0xFFFF
    bits = (jax.lax.bitcast_convert_type(x, jnp.uint32) + dither) >> 16 << 16
    return jax.lax.bitcast_convert_type(bits, jnp.float32).astype(jnp.bfloat16)


def _map_moments(function: Callable[[Array], Array], state: Any) -> Any:
    names = {"mu", "nu"} & set(state._fields)
    return state._replace(**{name: jax.tree.map(function, getattr(state, name)) for name in sorted(names)})
