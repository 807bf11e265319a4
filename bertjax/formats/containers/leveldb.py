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
_PLAIN, _SNAPPY = b"\0", b"\1"
_LONGEST_KEY = 1 << 12


def checksum(data: bytes) -> bytes:
    """CRC32C, masked so that data which contains checksums does not weaken it."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def read(path: Path) -> dict[bytes, bytes]:
    with parsing(path, "TensorFlow index", cramjam.DecompressionError):
        check_header_size(path, path.stat().st_size)
        table, unpacked = path.read_bytes(), 0
        if not table.endswith(_MAGIC):
            raise ValueError("it does not end as an index does")

        def block(handle: Cursor) -> bytes:
            nonlocal unpacked
            start, size = handle.varint(), handle.varint()
            content, kind = table[start : start + size], table[start + size : start + size + 1]
            if checksum(content + kind) != table[start + size + 1 : start + size + 5] or kind not in (_PLAIN, _SNAPPY):
                raise ValueError("a block fails its checksum")
            unpacked += size if kind == _PLAIN else Cursor(content).varint()
            check_header_size(path, unpacked)
            return content if kind == _PLAIN else bytes(cramjam.snappy.decompress_raw(content))

        footer = Cursor(table[-_FOOTER_SIZE:])
        block(footer)  # the meta-index, which TensorFlow leaves empty
        return dict(entry for _, handle in _entries(block(footer)) for entry in _entries(block(Cursor(handle))))


def write(path: Path, entries: Mapping[bytes, bytes]) -> None:
    table = bytearray()

    def add_block(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
        body, restarts = bytearray(), []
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
    restarts = int.from_bytes(block[-4:], "little")
    cursor, key = Cursor(block[: -4 * (restarts + 1)]), b""
    while cursor:
        shared, fresh, size = cursor.varint(), cursor.varint(), cursor.varint()
        if shared + fresh > _LONGEST_KEY:
            raise ValueError("a name is too long")
        key = key[:shared] + cursor.take(fresh)
        yield key, cursor.take(size)
