"""What one step of a compiled TPU program costs a chip. docs/performance.md gives the rules."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.planning.chips import Chip
from bertjax.planning.hlo import Computation, Instruction, Program

_VIEWS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_VIEW_CALLS = {"ConcatBitcast", "AllocateBuffer"}
_ASYNCHRONOUS = re.compile(r"(copy|slice|dynamic-slice|dynamic-update-slice|async)-(start|update|done)")
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start|-done)?")
# A ring sends both ways at once. A larger torus has more links, which are not counted on.
_LINKS = 2


class Charge(NamedTuple):
    instruction: Instruction
    basis: Literal["compiler", "kernel schedule", "bytes moved", "not charged", "collective"]
    runs: int
    """How often it runs in a step"""
    cycles: float
    """Of all those runs"""


def charges(program: Program, chip: Chip, kernel_cycles: Mapping[str, float]) -> list[Charge]:
    """Every instruction's cost. `kernel_cycles` has one call's cost for each Pallas kernel, by name."""

    def walk(computation: Computation, runs: int) -> Iterator[Charge]:
        for one in computation.values():
            called = program.computations.get(one.find(r"(?:calls|body|to_apply)=%([\w.-]+)") or "", {})
            inside = _collectives_in(program, called) if one.opcode in ("fusion", "async-start") else []
            target = one.find(r'custom_call_target="(\w+)"')
            moving = (one.bytes + sum(computation[name].bytes for name in one.operands)) / chip.bytes_per_cycle
            # A collective that overlaps other work is printed again in every fusion that it runs beside.
            if not one.name.startswith("async-collective-done") and not one.find(r"calls=%(async_collective_fusion)"):
                for collective in [one] if _COLLECTIVE.fullmatch(one.opcode) else inside:
                    yield Charge(collective, "collective", runs, runs * _collective_cycles(collective, chip))

            if one.opcode == "while":
                yield from walk(called, runs * _trip_count(program, one))
            elif one.opcode == "call":
                yield from walk(called, runs)
            elif one.opcode == "conditional":
                names = re.findall(r"%([\w.-]+)", one.attributes)
                branches = [list(walk(program.computations[name], runs)) for name in names]
                yield from max(branches, key=lambda branch: sum(charge.cycles for charge in branch))
            elif _COLLECTIVE.fullmatch(one.opcode):
                continue
            elif estimate := one.find(r'"estimated_cycles":"(\d+)"'):
                yield Charge(one, "compiler", runs, runs * int(estimate))
            elif target == "tpu_custom_call":
                yield Charge(one, "kernel schedule", runs, runs * max(_kernel_cycles(one, kernel_cycles), moving))
            elif inside or one.opcode in _VIEWS or target in _VIEW_CALLS or _ASYNCHRONOUS.fullmatch(one.opcode):
                yield Charge(one, "not charged", runs, 0)
            else:
                yield Charge(one, "bytes moved", runs, runs * moving)

    return list(walk(program.computations[program.entry], 1))


def _collectives_in(program: Program, computation: Computation) -> list[Instruction]:
    found = [one for one in computation.values() if _COLLECTIVE.fullmatch(one.opcode)]
    for one in computation.values():
        if one.opcode == "fusion":
            found += _collectives_in(program, program.computations[one.find(r"calls=%([\w.-]+)") or ""])
    return found


def _collective_cycles(one: Instruction, chip: Chip) -> float:
    if one.opcode.endswith("-done"):
        return 0
    listed = one.find(r"replica_groups=\{\{([\d,]+)\}")
    peers = len(listed.split(",")) if listed else int(one.find(r"replica_groups=\[\d+,(\d+)\]") or 0)
    others = (peers - 1) / peers if peers else 1
    # In results: a reduce-scatter's input is `peers` of them, and an all-reduce is a reduce-scatter and a gather.
    sent = {"reduce-scatter": max(peers, 1) * others, "all-reduce": 2 * others, "collective-permute": _LINKS}
    share = sent.get(one.opcode.removesuffix("-start"), others)
    return one.bytes * share / (_LINKS * chip.link_bandwidth) * chip.clock


def _kernel_cycles(one: Instruction, kernel_cycles: Mapping[str, float]) -> float:
    for name, cycles in kernel_cycles.items():
        if name in one.name:
            return cycles
    raise BertjaxError(f"cannot count the kernel {one.name}: its schedule is not known")


def _trip_count(program: Program, loop: Instruction) -> int:
    """JAX's loops count up from zero, so the limit in the condition is the number of trips."""
    if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    condition = program.computations[loop.find(r"condition=%([\w.-]+)") or ""]
    limits = [one.arguments for one in condition.values() if one.opcode == "constant"]
    if len(limits) != 1 or not limits[0].isdecimal():
        raise BertjaxError(f"cannot count the loop {loop.name}: its number of trips is not fixed")
    return int(limits[0])
