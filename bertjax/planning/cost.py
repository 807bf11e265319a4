"""What one step of a compiled TPU program costs a chip. docs/performance.md gives the rules.

How a slice's chips are linked follows the chapter on TPUs in Google's book "How to Scale Your Model".
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.planning.chips import Chip
from bertjax.planning.hlo import Computation, Instruction, Program

Coordinates = Sequence[Sequence[int]]
"""They give each device's place in its slice."""

_VIEWS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_VIEW_CALLS = {"ConcatBitcast", "AllocateBuffer"}
_ASYNCHRONOUS = re.compile(r"(copy|slice|dynamic-slice|dynamic-update-slice|async)-(start|update|done)")
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start|-done)?")
_RING_LINKS = 2
_POD_SIDE = 16
_CUBE_SIDE = 4


class Charge(NamedTuple):
    instruction: Instruction
    basis: Literal["compiler", "kernel schedule", "bytes moved", "not charged", "collective"]
    runs: int
    """The instruction runs this often in a step."""
    cycles: float
    """All those runs take this many together."""


def charges(
    program: Program, chip: Chip, kernel_cycles: Mapping[str, float], coordinates: Coordinates = ()
) -> list[Charge]:
    """Return every instruction's cost. `kernel_cycles` has one call's cost for each Pallas kernel, by name.

    `coordinates` are in the mesh's order. Without them, every group of devices is taken for a ring.
    """
    model = _CostModel(program, chip, kernel_cycles, coordinates)
    return list(model.charges(program.computations[program.entry], 1))


def links_for(chip: Chip, coordinates: Coordinates, group: Sequence[int]) -> int:
    """Return over how many links each device of a group sends at once: two in a ring, and one in a line.

    A larger torus has more, which are not counted on.
    """
    sides = np.max(coordinates, axis=0) + 1
    members = np.array(coordinates)[list(group)]
    spans = [np.unique(positions) for positions in members.T]
    for span, side, wraps in zip(spans, sides, _wraparounds(chip, sides), strict=True):
        if wraps and len(span) == side:
            return _RING_LINKS
    # A ring can also be laid through a rectangle of neighbours, with no wraparound.
    unbroken_spans = [span for span in spans if len(span) > 1 and (np.diff(span) == 1).all()]
    return _RING_LINKS if len(unbroken_spans) > 1 else 1


@dataclass(frozen=True)
class _CostModel:
    program: Program
    chip: Chip
    kernel_cycles: Mapping[str, float]
    coordinates: Coordinates

    def charges(self, computation: Computation, runs: int) -> Iterator[Charge]:
        """Yield the charges of a computation that runs so often in a step, and of all that it calls."""
        for instruction in computation.values():
            collectives = self._collectives_of(instruction)
            if not _repeats_a_collective(instruction):
                for collective in collectives:
                    yield Charge(collective, "collective", runs, runs * self._collective_cycles(collective))

            if instruction.opcode == "while":
                yield from self.charges(self._called_by(instruction), runs * self._trip_count(instruction))
            elif instruction.opcode == "call":
                yield from self.charges(self._called_by(instruction), runs)
            elif instruction.opcode == "conditional":
                yield from self._costliest_branch(instruction, runs)
            elif not _COLLECTIVE.fullmatch(instruction.opcode):
                yield self._compute_charge(instruction, computation, runs, holds_collective=bool(collectives))

    def _compute_charge(
        self, instruction: Instruction, computation: Computation, runs: int, *, holds_collective: bool
    ) -> Charge:
        """Charge an instruction that is neither control flow nor a collective, by the best basis that it has."""
        estimate = instruction.find(r'"estimated_cycles":"(\d+)"')
        if estimate:
            return Charge(instruction, "compiler", runs, runs * int(estimate))

        bytes_moved = instruction.bytes + sum(computation[name].bytes for name in instruction.operands)
        memory_cycles = bytes_moved / self.chip.bytes_per_cycle
        target = instruction.find(r'custom_call_target="(\w+)"')
        if target == "tpu_custom_call":
            cycles = max(self._scheduled_cycles(instruction), memory_cycles)
            return Charge(instruction, "kernel schedule", runs, runs * cycles)

        is_view = instruction.opcode in _VIEWS or target in _VIEW_CALLS
        if holds_collective or is_view or _ASYNCHRONOUS.fullmatch(instruction.opcode):
            return Charge(instruction, "not charged", runs, 0)
        return Charge(instruction, "bytes moved", runs, runs * memory_cycles)

    def _called_by(self, instruction: Instruction) -> Computation:
        name = instruction.find(r"(?:calls|body|to_apply)=%([\w.-]+)")
        return self.program.computations.get(name or "", {})

    def _costliest_branch(self, conditional: Instruction, runs: int) -> list[Charge]:
        names = re.findall(r"%([\w.-]+)", conditional.attributes)
        branches = [list(self.charges(self.program.computations[name], runs)) for name in names]
        return max(branches, key=lambda branch: sum(charge.cycles for charge in branch))

    def _trip_count(self, loop: Instruction) -> int:
        """Return how often a loop's body runs. JAX's loops count up from zero, so that is the condition's limit."""
        known = loop.find(r'"known_trip_count":\{"n":"(\d+)"')
        if known:
            return int(known)
        condition = self.program.computations[loop.find(r"condition=%([\w.-]+)") or ""]
        limits = [instruction.arguments for instruction in condition.values() if instruction.opcode == "constant"]
        if len(limits) != 1 or not limits[0].isdecimal():
            raise BertjaxError(f"cannot count the loop {loop.name}: its number of trips is not fixed")
        return int(limits[0])

    def _scheduled_cycles(self, kernel: Instruction) -> float:
        for name, cycles in self.kernel_cycles.items():
            if name in kernel.name:
                return cycles
        raise BertjaxError(f"cannot count the kernel {kernel.name}: its schedule is not known")

    def _collectives_of(self, instruction: Instruction) -> list[Instruction]:
        """Return the instruction if it is a collective, and else those that it wraps."""
        if _COLLECTIVE.fullmatch(instruction.opcode):
            return [instruction]
        if instruction.opcode in ("fusion", "async-start"):
            return self._collectives_in(self._called_by(instruction))
        return []

    def _collectives_in(self, computation: Computation) -> list[Instruction]:
        collectives = [instruction for instruction in computation.values() if _COLLECTIVE.fullmatch(instruction.opcode)]
        for instruction in computation.values():
            if instruction.opcode == "fusion":
                collectives += self._collectives_in(self._called_by(instruction))
        return collectives

    def _collective_cycles(self, collective: Instruction) -> float:
        if collective.opcode.endswith("-done"):
            return 0
        group = _first_group(collective) or range(len(self.coordinates))
        links = links_for(self.chip, self.coordinates, group) if self.coordinates else _RING_LINKS
        peers = len(group)
        share_of_others = (peers - 1) / peers if peers else 1
        # What a device sends, as a multiple of the result.
        match collective.opcode.removesuffix("-start"):
            case "reduce-scatter":  # whose input is a result for each peer
                sent = max(peers, 1) * share_of_others
            case "all-reduce":  # which is a reduce-scatter and a gather
                sent = 2 * share_of_others
            case "collective-permute":  # which uses one link, however many there are
                sent = links
            case _:
                sent = share_of_others
        return collective.bytes * sent / (links * self.chip.link_bandwidth) * self.chip.clock


def _repeats_a_collective(instruction: Instruction) -> bool:
    """Say whether its collective is charged elsewhere: one that overlaps other work is printed in each fusion of it."""
    if instruction.name.startswith("async-collective-done"):
        return True
    return instruction.find(r"calls=%(async_collective_fusion)") is not None


def _first_group(collective: Instruction) -> list[int]:
    """Return the devices of a collective's first group, which are listed, or given as a range that is reshaped."""

    def numbers(pattern: str) -> list[int]:
        text = collective.find(f"replica_groups={pattern}") or ""
        return [int(number) for number in re.findall(r"\d+", text)]

    shape = numbers(r"(\[[\d,]+\])<=")
    if not shape:
        return numbers(r"\{\{([\d,]+)\}")
    devices = np.arange(np.prod(shape)).reshape(numbers(r"\[[\d,]+\]<=(\[[\d,]+\])"))
    order = numbers(r"\[[\d,]+\]<=\[[\d,]+\]T(\([\d,]+\))")
    return devices.transpose(order or range(devices.ndim)).reshape(shape)[0].tolist()


def _wraparounds(chip: Chip, sides: np.ndarray) -> list[bool]:
    """Say for each axis whether a link joins its two ends."""
    if chip.name in ("v4", "v5p"):  # whose optical switches join only whole cubes
        return [bool((sides % _CUBE_SIDE == 0).all())] * len(sides)
    return [side == _POD_SIDE for side in sides]
