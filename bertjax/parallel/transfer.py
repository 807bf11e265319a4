"""Move arrays between the hosts' memory and a mesh that may span several hosts."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from bertjax.parallel.mesh import BY_ROWS, WHOLE, host_count, on


def place_rows(rows: Any, mesh: Mesh) -> Any:
    """Split each host's rows over its own devices."""
    by_rows = on(mesh, BY_ROWS)
    if _is_placed(rows, by_rows):
        return rows
    if host_count(mesh) == 1:
        return jax.device_put(rows, by_rows)
    return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, by_rows), rows)


def place_copy(array: Any, sharding: NamedSharding) -> jax.Array:
    """Place an array that every host has. `device_put` would first send it to all of them, to compare."""
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, lambda part: np.array(whole[part]))


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Put a whole copy on each device."""
    whole = on(mesh, WHOLE)
    if _is_placed(tree, whole):
        return tree
    if host_count(mesh) == 1:
        return jax.device_put(tree, whole)

    def on_mesh(leaf: Any) -> jax.Array:
        is_spread = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        return leaf if is_spread else place_copy(leaf, whole)

    return _gather(mesh)(jax.tree.map(on_mesh, tree))


def fetch(tree: Any, mesh: Mesh) -> Any:
    """Return whole NumPy arrays, on every host."""
    return jax.device_get(_on_every_host(tree, mesh))


def start_fetch(tree: Any, mesh: Mesh) -> Any:
    """Start copying to every host, so that `jax.device_get` need not wait for whatever the devices are given next."""
    return jax.copy_to_host_async(_on_every_host(tree, mesh))


def _on_every_host(tree: Any, mesh: Mesh) -> Any:
    return tree if host_count(mesh) == 1 else replicate(tree, mesh)


def _is_placed(tree: Any, sharding: NamedSharding) -> bool:
    # `device_put` takes milliseconds to find that out, which a single short text would feel.
    return all(getattr(leaf, "sharding", None) == sharding for leaf in jax.tree.leaves(tree))


@functools.cache
def _gather(mesh: Mesh) -> Any:
    return jax.jit(lambda tree: tree, out_shardings=on(mesh, WHOLE))
