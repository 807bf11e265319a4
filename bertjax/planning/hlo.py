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
        """Of its result, or of all its results."""
        arrays = _ARRAY.findall(self.shape)
        return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays) // 8

    def find(self, pattern: str) -> str | None:
        """The pattern's first group in the attributes."""
        return match[1] if (match := re.search(pattern, self.attributes)) else None


Computation = dict[str, Instruction]


class Program(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Program:
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif instruction := _INSTRUCTION.match(line):
            current[instruction[1]] = Instruction(*instruction.groups())
    return Program(computations, entry)
