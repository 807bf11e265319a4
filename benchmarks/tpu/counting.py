"""What a program's Pallas kernels do on a TPU: grid steps, bytes moved and operations. These are counts, not times.

A kernel's branches, loops and block indices depend only on the grid step and on tables in scalar memory. So its scalar
arithmetic is carried out here, for all grid steps at once, and each operation is counted as often as it is reached.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from benchmarks.tpu import mosaic
from bertjax.planning.kernel_schedule import equations

_LANES = 128
# These make no instruction.
_FREE = ("arith.constant", "tpu.bitcast", "tpu.erase_memref_layout", "scf.yield", "func.return")
_UNCHANGED = ("arith.extsi", "arith.extui", "arith.trunci", "arith.index_cast", "tpu.erase_memref_layout")
_SCALAR_OPERATIONS: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda left, right: (left - np.fmod(left, right)) // right,
    "arith.remsi": np.fmod,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.select": np.where,
    "memref.load": lambda table, *indices: table[indices],
}
# By the number of `arith.cmpi`'s predicate. The unsigned ones come after these.
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


@dataclass
class Counts:
    grid_steps: int = 0
    bytes_moved: int = 0
    operations: Counter[str] = field(default_factory=Counter)


def count(traced: Any, generation: int = 5) -> Counts:
    """For a program whose every input is all ones, so that each row of sequence ids is one text."""
    counts = Counts()
    for kernel, tables in zip(mosaic.kernels_in(traced), _scalar_tables(traced.jaxpr), strict=True):
        with mosaic.in_registers(kernel, generation) as module:
            functions = {function.name.value: function for function in module.body.operations}
            main = functions["main"]
            grid = list(ir.DenseI64ArrayAttr(main.attributes["iteration_bounds"]))
            steps = math.prod(grid)
            arguments = [*np.indices(grid).reshape(len(grid), steps), *tables]
            counts.grid_steps += steps
            counts.bytes_moved += _bytes_moved(functions, arguments, steps)
            scalars = dict(zip(main.entry_block.arguments, arguments, strict=False))
            counts.operations += _operations(main.entry_block, scalars, np.ones(steps, bool))
    return counts


def _bytes_moved(functions: dict[str, Any], arguments: Sequence[np.ndarray], steps: int) -> int:
    """A block is copied whenever its index changes. Its last axis is padded to whole registers."""
    main = functions["main"]
    blocks = list(main.entry_block.arguments)[len(arguments) :]
    total = 0
    for window, block in zip(main.attributes["window_params"], blocks, strict=False):
        index_map = functions[window["transform_indices"].value].entry_block
        scalars = dict(zip(index_map.arguments, arguments, strict=True))
        results = list(index_map.operations)[-1].operands
        indices = np.stack([np.broadcast_to(_value(result, scalars), steps) for result in results])
        copies = 1 + np.count_nonzero(np.diff(indices).any(axis=0))
        *outer, last = block.type.shape
        total += copies * math.prod(outer) * (last + -last % _LANES) * block.type.element_type.width // 8
    return int(total)


def _operations(block: ir.Block, scalars: dict[ir.Value, Any], is_reached: np.ndarray) -> Counter[str]:
    """`is_reached` says, for each grid step, whether this block runs."""
    counts = Counter[str]()
    runs = int(is_reached.sum())
    for view in block.operations if runs else ():
        operation = view.operation
        if operation.name == "scf.if":
            holds = _value(operation.operands[0], scalars) != 0
            for region, is_taken in zip(operation.regions, (holds, ~holds), strict=True):
                for branch in region.blocks:
                    counts += _operations(branch, scalars, is_reached & is_taken)
        elif operation.name == "scf.for":
            index, stop, stride = (_value(bound, scalars) for bound in list(operation.operands)[:3])
            [body] = operation.regions[0].blocks
            while (goes_on := is_reached & (index < stop)).any():
                counts += _operations(body, scalars | {body.arguments[0]: index}, goes_on)
                index = index + stride
        elif len(operation.regions) or operation.name == "tpu.enqueue_dma":
            raise NotImplementedError(f"there is no rule for counting {operation.name}")
        elif operation.name not in _FREE:
            counts[operation.name] += runs
    return counts


def _value(value: ir.Value, scalars: dict[ir.Value, Any]) -> Any:
    """A scalar's value at each grid step. `scalars` holds those that are known."""
    if value not in scalars:
        operation = value.owner.operation
        operands = [_value(operand, scalars) for operand in operation.operands]
        if operation.name == "arith.constant":
            scalars[value] = np.int64(operation.attributes["value"].value)
        elif operation.name == "arith.cmpi":
            scalars[value] = _COMPARISONS[operation.attributes["predicate"].value](*operands).astype(np.int64)
        elif operation.name in _UNCHANGED:
            scalars[value] = operands[0]
        else:
            scalars[value] = _SCALAR_OPERATIONS[operation.name](*operands)
    return scalars[value]


def _scalar_tables(program: Any) -> list[list[np.ndarray]]:
    """What each Pallas call of the program gets in scalar memory."""

    @jax.jit
    def tables() -> list[list[jax.Array]]:
        found: list[list[jax.Array]] = []
        _run_around_kernels(program, [jnp.ones(one.shape, one.dtype) for one in program.in_avals], found)
        return found

    return jax.tree.map(lambda table: np.asarray(table, np.int64), tables())


def _run_around_kernels(program: Any, arguments: Sequence[Any], found: list[list[jax.Array]]) -> list[Any]:
    """Run a jaxpr with zeros for what its kernels give, and add each kernel's tables to `found`."""
    jaxpr = getattr(program, "jaxpr", program)  # only a closed one has constants
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if hasattr(variable, "val") else values[variable] for variable in variables]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        if equation.primitive.name == "pallas_call":
            found.append(operands[: equation.params["grid_mapping"].num_index_operands])
            results = [jnp.zeros(result.aval.shape, result.aval.dtype) for result in equation.outvars]
        elif inner and any(equations(inner, "pallas_call")):
            results = _run_around_kernels(inner, operands, found)
        else:
            functions, parameters = equation.primitive.get_bind_params(equation.params)
            results = equation.primitive.bind(*functions, *operands, **parameters)
            results = results if equation.primitive.multiple_results else [results]
        values |= zip(equation.outvars, results, strict=True)
    return read(jaxpr.outvars)
