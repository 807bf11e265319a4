"""What one step of a compiled TPU program costs a chip. docs/performance.md gives the rules."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.planning.chips import Chip
from bertjax.planning.hlo import Computation, Instruction, Program
from bertjax.planning.topology import RING_LINKS, Coordinates, links_for

_VIEWS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_VIEW_CALLS = {"ConcatBitcast", "AllocateBuffer"}
_ASYNCHRONOUS = re.compile(r"(copy|slice|dynamic-slice|dynamic-update-slice|async)-(start|update|done)")
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start|-done)?")


class Charge(NamedTuple):
    instruction: Instruction
    basis: Literal["compiler", "kernel schedule", "bytes moved", "not charged", "collective"]
    runs: int
    """How often it runs in a step"""
    cycles: float
    """Of all those runs"""


def charges(
    program: Program, chip: Chip, kernel_cycles: Mapping[str, float], coordinates: Coordinates = ()
) -> list[Charge]:
    """Every instruction's cost. `kernel_cycles` has one call's cost for each Pallas kernel, by name.

    `coordinates` are in the mesh's order. Without them, every group of devices is taken for a ring.
    """

    def walk(computation: Computation, runs: int) -> Iterator[Charge]:
        for one in computation.values():
            called = program.computations.get(one.find(r"(?:calls|body|to_apply)=%([\w.-]+)") or "", {})
            inside = _collectives_in(program, called) if one.opcode in ("fusion", "async-start") else []
            target = one.find(r'custom_call_target="(\w+)"')
            moving = (one.bytes + sum(computation[name].bytes for name in one.operands)) / chip.bytes_per_cycle
            # A collective that overlaps other work is printed again in every fusion that it runs beside.
            if not one.name.startswith("async-collective-done") and not one.find(r"calls=%(async_collective_fusion)"):
                for collective in [one] if _COLLECTIVE.fullmatch(one.opcode) else inside:
                    yield Charge(
                        collective, "collective", runs, runs * _collective_cycles(collective, chip, coordinates)
                    )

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


def _collective_cycles(one: Instruction, chip: Chip, coordinates: Coordinates) -> float:
    if one.opcode.endswith("-done"):
        return 0
    group = _first_group(one) or range(len(coordinates))
    links = links_for(chip, coordinates, group) if coordinates else RING_LINKS
    peers = len(group)
    others = (peers - 1) / peers if peers else 1
    # In results: a reduce-scatter's input is `peers` of them, and an all-reduce is a reduce-scatter and a gather.
    sent = {"reduce-scatter": max(peers, 1) * others, "all-reduce": 2 * others, "collective-permute": links}
    share = sent.get(one.opcode.removesuffix("-start"), others)
    return one.bytes * share / (links * chip.link_bandwidth) * chip.clock


def _first_group(one: Instruction) -> list[int]:
    """The devices of a collective's first group, which are listed, or given as a range that is reshaped."""

    def numbers(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", one.find(f"replica_groups={pattern}") or "")]

    if not (shape := numbers(r"(\[[\d,]+\])<=")):
        return numbers(r"\{\{([\d,]+)\}")
    devices = np.arange(np.prod(shape)).reshape(numbers(r"\[[\d,]+\]<=(\[[\d,]+\])"))
    order = numbers(r"\[[\d,]+\]<=\[[\d,]+\]T(\([\d,]+\))")
    return devices.transpose(order or range(devices.ndim)).reshape(shape)[0].tolist()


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
