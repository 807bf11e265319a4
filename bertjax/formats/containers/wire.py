"""Varints and protocol-buffer fields: enough to read TensorFlow's index and SentencePiece's model."""

from collections import defaultdict
from typing import Any

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


class Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise EOFError("a field runs past its end")
        return self._data[self._at - size : self._at]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._at]
            self._at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")


def parse(message: bytes) -> defaultdict[int, list[Any]]:
    """Each field's values by its number: integers for varints, and bytes for everything else."""
    cursor, fields = Cursor(message), defaultdict(list)
    while cursor:
        number, kind = divmod(cursor.varint(), 8)
        if kind == _VARINT:
            value: Any = cursor.varint()
        else:
            value = cursor.take(cursor.varint() if kind == _BYTES else {_FIXED64: 8, _FIXED32: 4}[kind])
        fields[number].append(value)
    return fields


def last(values: list[Any], default: Any = 0) -> Any:
    """A field that holds its default is left out of a message."""
    return values[-1] if values else default


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number * 8 + _VARINT) + varint(value)
    return varint(number * 8 + _BYTES) + varint(len(value)) + value


def fixed32(number: int, value: bytes) -> bytes:
    return varint(number * 8 + _FIXED32) + value
