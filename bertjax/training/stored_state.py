"""A training state as the named arrays of a checkpoint, in each version of that format."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bertjax.core.schema import Params, flatten, unflatten
from bertjax.training.optimizer import name_of
from bertjax.training.step import TrainState

_MOMENTS = "opt_state/direction/"


class Inspection(NamedTuple):
    is_finite: jax.Array
    checksum: jax.Array


def to_arrays(state: TrainState) -> Params:
    """By their paths in the state, so that reading needs none of the optimizer's classes. Orbax takes no empty ones."""
    return unflatten({name_of(path): _raw(leaf) for path, leaf in jax.tree.leaves_with_path(state) if leaf.size})


def inspect(state: TrainState) -> Inspection:
    return _inspect(to_arrays(state))


def restore(read: Callable[[Params], Params], like: TrainState, version: int) -> tuple[TrainState, Inspection]:
    """`read` restores the arrays of the names, shapes and shardings that it is given."""
    if version < 3:
        return _restore_adam(read, like)
    arrays = read(to_arrays(like))
    by_name = flatten(arrays)

    def leaf(path: Any, shape: Any) -> jax.Array:
        if not shape.size:
            return jnp.zeros(shape.shape, shape.dtype, device=shape.sharding)
        return jax.random.wrap_key_data(by_name[name_of(path)]) if _is_key(shape) else by_name[name_of(path)]

    return jax.tree.map_with_path(leaf, like), _inspect(arrays)


def _restore_adam(read: Callable[[Params], Params], like: TrainState) -> tuple[TrainState, Inspection]:
    """Versions 1 and 2 have Adam's moments beside the parameters, and the step for every count."""
    shapes = flatten(to_arrays(like)).items()
    arrays = read(unflatten({name.removeprefix(_MOMENTS): x for name, x in shapes if not name.endswith("/count")}))
    by_name = flatten(arrays)

    def leaf(path: Any, _: Any) -> jax.Array:
        name = name_of(path).removeprefix(_MOMENTS)
        return by_name[name] if name in by_name else jnp.copy(arrays["step"])

    return jax.tree.map_with_path(leaf, like), _inspect([arrays[part] for part in ("step", "params", "mu", "nu")])


@jax.jit
def _inspect(arrays: Any) -> Inspection:
    """The checksum is a sum that wraps around, so it is the same however the arrays are sharded."""
    leaves, checksum = jax.tree.leaves(arrays), jnp.uint32(0)
    for leaf in leaves:
        place = jnp.uint32(0)
        for axis, size in enumerate(leaf.shape):
            place = place * size + jax.lax.broadcasted_iota(jnp.uint32, leaf.shape, axis)
        bits = jax.lax.bitcast_convert_type(leaf if leaf.itemsize == 4 else leaf.astype(jnp.float32), jnp.uint32)
        checksum = 31 * checksum + (bits * (2 * place + 1)).sum()
    # An optimizer may keep an infinite scalar on purpose, such as its best loss so far.
    return Inspection(jnp.stack([jnp.isfinite(x).all() if x.ndim else ~jnp.isnan(x) for x in leaves]).all(), checksum)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: Any) -> Any:
    if not _is_key(leaf):
        return leaf
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf)
    return jax.eval_shape(jax.random.key_data, leaf).update(sharding=leaf.sharding)
