"""How much of a TPU core's vector memory (VMEM) a Pallas kernel needs, worked out from its blocks.

Our kernels choose blocks that fit in `BUDGET`. So one program serves every chip, and none raises the compiler's limit.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MIB = 2**20
# For one core, as in JAX's `pallas.tpu.get_tpu_info`.
CAPACITY = {"v4": 16 * MIB, "v5e": 128 * MIB, "v5p": 64 * MIB, "v6e": 128 * MIB}
BUDGET = min(CAPACITY.values())

Buffer = tuple[tuple[int, ...], DTypeLike]
"""A shape and a dtype."""

_LANES = 128
_SUBLANES = 8
# Scores, weights, their two gradients, and the masks. The compiler decides what spills, so this is an allowance.
_LIVE_SCORE_ARRAYS = 6


def need(blocks: Iterable[Buffer], scratch: Iterable[Buffer] = (), scores: int = 0) -> int:
    """Return the bytes that a kernel needs.

    Args:
        blocks: The block of each input and output. Pallas holds two of each, and copies one while the other is in use.
        scratch: The kernel's scratch buffers.
        scores: How many scores of one head it works on at once. They do not fit in registers, and spill to VMEM.
    """
    copied = sum(buffer_bytes(*block) for block in blocks)
    kept = sum(buffer_bytes(*buffer) for buffer in scratch)
    return 2 * copied + kept + _LIVE_SCORE_ARRAYS * 4 * scores


def buffer_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """Return a buffer's size once its last two axes are padded to whole vector registers."""
    *outer, rows, columns = (1, 1, *shape)
    item_size = jnp.dtype(dtype).itemsize
    register_rows = _SUBLANES * 4 // item_size
    return math.prod(outer) * _round_up(rows, register_rows) * _round_up(columns, _LANES) * item_size


def traced_needs(jaxpr: Any) -> list[int]:
    """Return the `need` of each Pallas kernel in a traced program, from its own buffers and its largest product."""
    return [_traced_need(call) for call in _equations(jaxpr, "pallas_call")]


def _traced_need(call: Any) -> int:
    mapping = call.params["grid_mapping"]
    kernel = call.params["jaxpr"]
    references = [variable.aval for variable in kernel.invars]
    blocks = references[mapping.slice_block_ops]
    scratch = references[mapping.slice_scratch_ops]
    products = [dot.outvars[0].aval.size for dot in _equations(kernel, "dot_general")]
    return need(
        [(block.shape, block.dtype) for block in blocks],
        [(buffer.shape, buffer.dtype) for buffer in scratch],
        scores=max(products, default=0),
    )


def _equations(jaxpr: Any, primitive: str) -> Iterable[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if hasattr(parameter, "eqns"):
                yield from _equations(parameter, primitive)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
