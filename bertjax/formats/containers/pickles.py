"""Pickles as plain data. Nothing is imported or called: a class or function in a file stays a name.

Each container then picks out the few names that it knows, and builds arrays from their arguments itself.
"""

import os
import pickle  # only for the opcodes' names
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
    """A stand-in for the global `name` or, if it has `arguments`, for what calling that would give."""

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
    """Read the next pickle in `file`, and add the persistent references that it makes to `references`."""
    if references is None:
        references = []
    machine = _Machine(references)
    opcodes = pickletools.genops(cast(BinaryIO, _Bounded(file)))
    for count, (opcode, argument, _) in enumerate(opcodes):
        if count > _MOST_OPCODES:
            raise ValueError(f"its pickle has more than {_MOST_OPCODES:,} opcodes")
        machine.step(opcode.name, argument)
    return machine.stack.pop()


def is_call(value: Any, *names: str) -> bool:
    """Return whether `value` stands for a call of one of these globals."""
    return isinstance(value, Inert) and value.name in names and value.arguments is not None


def dump(value: Any, file: BinaryIO, protocol: int) -> None:
    """Write a pickle. Python's own pickler would import each global that it names.

    An array is written as its bytes, which needs protocol 4.
    """
    file.write(pickle.PROTO + bytes([protocol]))
    file.writelines(_encode(value))
    file.write(pickle.STOP)


class _Bounded:
    """A file that refuses a length past its end before anything is allocated."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        start = file.tell()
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
    """Pickle's stack machine, with only the opcodes that checkpoints use."""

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
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "POP":
                self._pop(1)
            case "POP_MARK":
                self._pop_marked()
            case "APPEND":
                self._append(self._pop(1))
            case "APPENDS" | "ADDITEMS":
                self._append(self._pop_marked())
            case "SETITEM":
                self._set_items(self._pop(2))
            case "SETITEMS":
                self._set_items(self._pop_marked())
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Inert):
                    self.stack[-1].state = state
            case _:
                value = self._make(opcode, argument)
                self.stack.append(value)

    def _append(self, items: list[Any]) -> None:
        if not isinstance(self.stack[-1], Inert):
            self.stack[-1].extend(items)

    def _set_items(self, items: list[Any]) -> None:
        if not isinstance(self.stack[-1], Inert):
            self.stack[-1].update(_as_dict(items))

    def _make(self, opcode: str, argument: Any) -> Any:
        """Return the value that this opcode pushes."""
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
            case "REDUCE" | "NEWOBJ":
                callee, arguments = self._pop(2)
                return _call(callee, arguments)
            case "NEWOBJ_EX":
                callee, arguments, _keywords = self._pop(3)
                return _call(callee, arguments)
            case "BINPERSID":
                self._references.append(Persistent(self.stack.pop()))
                return self._references[-1]
        raise ValueError(f"its pickle uses the opcode {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items = self.stack
        self.stack = self._below_marks.pop()
        return items


def _call(callee: Inert, arguments: Any) -> Any:
    """Return what stands for this call. An OrderedDict becomes a plain dict."""
    if not isinstance(arguments, tuple):
        raise ValueError("its pickle has a call without arguments")
    if callee.name != "collections.OrderedDict":
        return Inert(callee.name, arguments)
    items = []
    if arguments:  # Python 2 passed the items as pairs
        for key, value in arguments[0]:
            items += [key, value]
    return _as_dict(items)


def _as_dict(items: list[Any]) -> dict[Any, Any]:
    """Return the dict of alternating keys and values."""
    # Hashing a nested tuple can take for ever, and no weight has one as its key.
    keys = (key if isinstance(key, str | int) else Inert("key") for key in items[::2])
    return dict(zip(keys, items[1::2], strict=True))


def _encode(value: Any) -> Iterator[Any]:
    """Yield the opcodes and data that rebuild `value`."""
    match value:
        case None:
            yield pickle.NONE
        case True:
            yield pickle.NEWTRUE
        case False:
            yield pickle.NEWFALSE
        case int() if abs(value) < 1 << 31:
            yield pickle.BININT + struct.pack("<i", value)
        case int():
            yield pickle.LONG1 + bytes([8]) + struct.pack("<q", value)
        case float():
            yield pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            yield pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
        case np.ndarray():
            yield pickle.BINBYTES8 + struct.pack("<Q", value.nbytes)
            yield np.ascontiguousarray(value).data
        case tuple():
            yield pickle.MARK
            for item in value:
                yield from _encode(item)
            yield pickle.TUPLE
        case list():
            yield pickle.EMPTY_LIST + pickle.MARK
            for item in value:
                yield from _encode(item)
            yield pickle.APPENDS
        case dict():
            yield pickle.EMPTY_DICT + pickle.MARK
            for key, item in value.items():
                yield from _encode(key)
                yield from _encode(item)
            yield pickle.SETITEMS
        case Persistent():
            yield from _encode(value.key)
            yield pickle.BINPERSID
        case Inert():
            module, _, name = value.name.rpartition(".")
            yield pickle.GLOBAL + f"{module}\n{name}\n".encode()
            if value.arguments is not None:
                yield from _encode(value.arguments)
                yield pickle.REDUCE
            if value.state is not None:
                yield from _encode(value.state)
                yield pickle.BUILD
        case _:
            raise TypeError(f"cannot pickle {type(value).__name__}")
