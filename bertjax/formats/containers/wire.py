"""Varints and protocol-buffer fields: enough to read TensorFlow's index and SentencePiece's model."""

from collections import defaultdict
from typing import Any

_VARINT = 0
_FIXED64 = 1
_BYTES = 2
_FIXED32 = 5
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}


class Cursor:
    """A position in some bytes. It is true while some are left to read."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    def take(self, size: int) -> bytes:
        self._position += size
        if self._position > len(self._data):
            raise EOFError("a field runs past its end")
        return self._data[self._position - size : self._position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._position]
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")


def parse(message: bytes) -> defaultdict[int, list[Any]]:
    """Return each field's values by its number: integers for varints, and bytes for everything else."""
    cursor = Cursor(message)
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    while cursor:
        number, wire_type = divmod(cursor.varint(), 8)
        if wire_type == _VARINT:
            fields[number].append(cursor.varint())
        elif wire_type == _BYTES:
            fields[number].append(cursor.take(cursor.varint()))
        else:
            fields[number].append(cursor.take(_FIXED_SIZES[wire_type]))
    return fields


def last(values: list[Any], default: Any = 0) -> Any:
    """Return a field's value. A message leaves out a field that holds its default."""
    return values[-1] if values else default


def varint(value: int) -> bytes:
    """Encode an integer, seven bits to a byte."""
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number: int, value: int | bytes) -> bytes:
    """Encode a field that holds an integer or bytes."""
    if isinstance(value, int):
        return varint(number * 8 + _VARINT) + varint(value)
    return varint(number * 8 + _BYTES) + varint(len(value)) + value


def fixed32(number: int, value: bytes) -> bytes:
    """Encode a field that holds exactly four bytes."""
    return varint(number * 8 + _FIXED32) + value
