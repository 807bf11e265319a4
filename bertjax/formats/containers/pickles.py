"""Pickles as plain data. Nothing is imported or called: a class or function in a file stays a name.

Each container then picks out the few names that it knows, and builds arrays from their arguments itself.
"""

import os
import pickletools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import numpy as np

_MOST_OPCODES = 1 << 20  # BERT-large with its optimizer state has a twentieth of this
_LONGEST_LINE = 1 << 12
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


@dataclass(eq=False, repr=False)
class Inert:
    """Stands for the global `name`; with `arguments`, for what calling it would give."""

    name: str
    arguments: tuple[Any, ...] | None = None
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(frozen=True)
class Persistent:
    """A reference to data outside the pickle."""

    key: Any


def load(file: BinaryIO, references: list[Persistent] | None = None) -> Any:
    """The next pickle in `file`. The persistent references that it makes are added to `references`."""
    machine = _Machine([] if references is None else references)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(cast(BinaryIO, _Bounded(file)))):
        if count > _MOST_OPCODES:
            raise ValueError(f"its pickle has more than {_MOST_OPCODES:,} opcodes")
        machine.step(opcode.name, argument)
    return machine.stack.pop()


def is_call(value: Any, *names: str) -> bool:
    return isinstance(value, Inert) and value.name in names and value.arguments is not None


def dump(value: Any, file: BinaryIO, protocol: int) -> None:
    """Python's own pickler would import each global. An array is written as its bytes, which needs protocol 4."""
    file.write(bytes([0x80, protocol]))
    file.writelines(_encode(value))
    file.write(b".")


class _Bounded:
    """A file that refuses a length past its end before anything is allocated."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, start = file, file.tell()
        self._left = file.seek(0, os.SEEK_END) - start
        file.seek(start)

    def read(self, size: int) -> bytes:
        if size > self._left:
            raise EOFError("its pickle runs past its end")
        self._left -= size
        return self._file.read(size)

    def readline(self) -> bytes:
        line = self._file.readline(_LONGEST_LINE)
        self._left -= len(line)
        return line


class _Machine:
    def __init__(self, references: list[Persistent]) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._references = references

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "POP":
                self._pop(1)
            case "POP_MARK":
                self._pop_marked()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_marked()
                if not isinstance(self.stack[-1], Inert):
                    self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_marked()
                if not isinstance(self.stack[-1], Inert):
                    self.stack[-1].update(_as_dict(items))
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Inert):
                    self.stack[-1].state = state
            case _:
                value = self._make(opcode, argument)
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "EMPTY_TUPLE":
                return ()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "TUPLE" | "FROZENSET":
                return tuple(self._pop_marked())
            case "LIST":
                return self._pop_marked()
            case "DICT":
                return _as_dict(self._pop_marked())
            case "GLOBAL":
                return Inert(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Inert(".".join(self._pop(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, arguments, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(arguments, tuple):
                    raise ValueError("its pickle has a call without arguments")
                if callee.name == "collections.OrderedDict":  # Python 2 passed the items as pairs
                    return _as_dict(
                        [part for key, value in (arguments[0] if arguments else ()) for part in (key, value)]
                    )
                return Inert(callee.name, arguments)
            case "BINPERSID":
                self._references.append(Persistent(self.stack.pop()))
                return self._references[-1]
        raise ValueError(f"its pickle uses the opcode {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items


def _as_dict(items: list[Any]) -> dict[Any, Any]:
    # Hashing a nested tuple can take for ever, and no weight has one as its key.
    keys = (key if isinstance(key, str | int) else Inert("key") for key in items[::2])
    return dict(zip(keys, items[1::2], strict=True))


def _encode(value: Any) -> Iterator[Any]:
    match value:
        case None:
            yield b"N"
        case bool():
            yield b"\x88" if value else b"\x89"
        case int():
            yield b"J" + struct.pack("<i", value) if abs(value) < 1 << 31 else b"\x8a\x08" + struct.pack("<q", value)
        case float():
            yield b"G" + struct.pack(">d", value)
        case str():
            yield b"X" + struct.pack("<I", len(value.encode())) + value.encode()
        case np.ndarray():
            yield b"\x8e" + struct.pack("<Q", value.nbytes)
            yield np.ascontiguousarray(value).data
        case tuple() | list() | dict():
            is_dict = isinstance(value, dict)
            yield b"}(" if is_dict else b"](" if isinstance(value, list) else b"("
            for item in [part for pair in value.items() for part in pair] if isinstance(value, dict) else value:
                yield from _encode(item)
            yield b"u" if is_dict else b"e" if isinstance(value, list) else b"t"
        case Persistent():
            yield from _encode(value.key)
            yield b"Q"
        case Inert():
            module, _, name = value.name.rpartition(".")
            yield f"c{module}\n{name}\n".encode()
            for part, opcode in (value.arguments, b"R"), (value.state, b"b"):
                if part is not None:
                    yield from _encode(part)
                    yield opcode
        case _:
            raise TypeError(f"cannot pickle {type(value).__name__}")
