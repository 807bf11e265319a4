"""LevelDB's sorted table, the form of a TensorFlow checkpoint's `.index` file."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import cramjam
import google_crc32c

from bertjax.base.files import check_header_size
from bertjax.formats.containers.stored import parsing
from bertjax.formats.containers.wire import Cursor, varint

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_PLAIN = b"\0"
_SNAPPY = b"\1"
_LONGEST_KEY = 1 << 12


def checksum(data: bytes) -> bytes:
    """Return the CRC32C, masked so that data which contains checksums does not weaken it."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def read(path: Path) -> dict[bytes, bytes]:
    """Return the table's values by key."""
    with parsing(path, "TensorFlow index", cramjam.DecompressionError):
        check_header_size(path, path.stat().st_size)
        table = path.read_bytes()
        unpacked = 0
        if not table.endswith(_MAGIC):
            raise ValueError("it does not end as an index does")

        def read_block(handle: Cursor) -> bytes:
            nonlocal unpacked
            start = handle.varint()
            end = start + handle.varint()
            content = table[start:end]
            compression = table[end : end + 1]
            stored_checksum = table[end + 1 : end + 5]
            if checksum(content + compression) != stored_checksum or compression not in (_PLAIN, _SNAPPY):
                raise ValueError("a block fails its checksum")
            unpacked += len(content) if compression == _PLAIN else Cursor(content).varint()
            check_header_size(path, unpacked)
            if compression == _PLAIN:
                return content
            return bytes(cramjam.snappy.decompress_raw(content))

        footer = Cursor(table[-_FOOTER_SIZE:])
        read_block(footer)  # the meta-index, which TensorFlow leaves empty
        entries: dict[bytes, bytes] = {}
        for _, handle in _entries(read_block(footer)):
            entries.update(_entries(read_block(Cursor(handle))))
        return entries


def write(path: Path, entries: Mapping[bytes, bytes]) -> None:
    """Write a table that has all its entries in one uncompressed block."""
    table = bytearray()

    def add_block(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
        body = bytearray()
        restarts = []
        for key, value in pairs:  # every key is whole, so a search may start at any of them
            restarts.append(len(body))
            body += varint(0) + varint(len(key)) + varint(len(value)) + key + value
        restarts = restarts or [0]
        content = bytes(body) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        handle = varint(len(table)) + varint(len(content))
        table.extend(content + _PLAIN + checksum(content + _PLAIN))
        return handle

    data = add_block(sorted(entries.items()))
    handles = add_block([]) + add_block([(max(entries), data)])
    path.write_bytes(table + handles.ljust(_FOOTER_SIZE - len(_MAGIC), b"\0") + _MAGIC)


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield a block's keys and values. A key stores only what it does not share with the one before."""
    restarts = int.from_bytes(block[-4:], "little")
    cursor = Cursor(block[: -4 * (restarts + 1)])
    key = b""
    while cursor:
        shared = cursor.varint()
        fresh = cursor.varint()
        size = cursor.varint()
        if shared + fresh > _LONGEST_KEY:
            raise ValueError("a name is too long")
        key = key[:shared] + cursor.take(fresh)
        yield key, cursor.take(size)
