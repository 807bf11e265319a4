"""Just enough of a parser for the text of a compiled program."""

import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(,.*|)$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @property
    def bytes(self) -> int:
        """The size of its result, or of all its results."""
        total_bits = 0
        for bits, sizes in _ARRAY.findall(self.shape):
            elements = math.prod(map(int, re.findall(r"\d+", sizes)))
            total_bits += int(bits or 8) * elements
        return total_bits // 8

    def find(self, pattern: str) -> str | None:
        """Return the pattern's first group in the attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None


Computation = dict[str, Instruction]


class Program(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Program:
    """Return the computations of a compiled program's text, each with its instructions by name."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            is_entry, name = header.groups()
            current = {}
            computations[name] = current
            if is_entry:
                entry = name
        elif instruction := _INSTRUCTION.match(line):
            current[instruction[1]] = Instruction(*instruction.groups())
    return Program(computations, entry)
