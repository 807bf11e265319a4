"""Decompress and decode a file's bytes, a block at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
from collections.abc import Iterator
from typing import Any

import chardet

from bertjax.base.errors import BertjaxError, reported_as, require
from bertjax.base.notices import notice_once

RECORD_LIMIT = 16_000_000
"""A line, row, sentence or JSON record may have this many characters."""

_BLOCK = 1 << 16
_SAMPLE = 1 << 20  # An encoding is guessed from this many bytes.
_SURROGATE = re.compile("[\ud800-\udfff]")


def too_long(origin: str, remedy: str = "split it") -> BertjaxError:
    """Return the error for a record that is over the limit."""
    return BertjaxError(f"{origin}: the record is longer than the limit of {RECORD_LIMIT:,} characters; {remedy}")


def is_unicode(text: str) -> bool:
    """Say whether the text is free of lone surrogates, which stand for bytes that could not be decoded."""
    return text.isascii() or not _SURROGATE.search(text)


def check_unpacked(name: str, size: int, packed: int, is_streamed: bool) -> None:
    """Refuse a file that unpacks to over 100 times its size, as no real data set does.

    What is held in memory whole has a smaller allowance than what streams past.
    """
    allowance = 16 * RECORD_LIMIT if is_streamed else 4 * RECORD_LIMIT
    if size > 100 * packed + allowance:
        remedy = "unpack it, or save it as plain CSV"
        raise BertjaxError(f"{name} unpacks from {packed:,} bytes to {size:,}, over the limit; {remedy}")


def decode(raw: io.BufferedReader, name: str, encoding: str | None, keep_ends: bool) -> Iterator[str]:
    """Yield blocks of text, with "\\n" for every line ending unless `keep_ends`.

    If no `encoding` is given, the first block that is not ASCII settles it.
    """
    stream = _decompressed(raw, name)
    newlines = io.IncrementalNewlineDecoder(None, translate=not keep_ends)
    decoder = None
    line = 1
    is_last = False
    with reported_as(f"{name} is damaged or cut short"):
        while not is_last:
            block = stream.read(_BLOCK) + stream.readline(_BLOCK)
            is_last = not block
            check_unpacked(name, stream.tell(), raw.tell(), is_streamed=True)
            if decoder is None and (encoding or not block.isascii() or b"\0" in block):
                if not encoding and not _is_utf8(block):
                    block += stream.read(_SAMPLE) + stream.readline(_BLOCK)
                    encoding = _guess_encoding(block, name)
                encoding = encoding or "UTF-8"
                # Bad bytes are escaped and not raised, so that the error can name their line.
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
            text = decoder.decode(block, final=is_last) if decoder else block.decode()
            if line == 1:
                text = text.removeprefix("\ufeff")
            _check_text(text, name, line, encoding)
            line += text.count("\n")
            yield newlines.decode(text, final=is_last)


def _check_text(text: str, name: str, first_line: int, encoding: str | None) -> None:
    """Refuse a block that has a NUL or a byte that could not be decoded."""
    if "\0" not in text and is_unicode(text):
        return
    before = re.split("[\0\ud800-\udfff]", text, maxsplit=1)[0]
    line = first_line + before.count("\n")
    if is_unicode(text):
        raise BertjaxError(f"{name}:{line}: this is not text, as it holds a NUL byte; remove the byte")
    remedy = "mend the line, or if the whole file has another encoding, set data.encoding"
    raise BertjaxError(f"{name}:{line}: this is not {encoding} text; {remedy}")


def _decompressed(raw: io.BufferedReader, name: str) -> Any:
    """Return a stream of the file's bytes, decompressed if its first bytes call for that."""
    start = raw.peek()
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.open(raw)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(raw)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        return require(module, "backports.zstd", f"reading {name}").open(raw)
    return raw


def _is_utf8(block: bytes) -> bool:
    """Say whether most lines are UTF-8. A few damaged ones are errors, and no reason to decode the rest otherwise."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block)
    lines = [line for line in text.split("\n") if not line.isascii()]
    return "\0" not in text[:64] and 2 * sum(map(is_unicode, lines)) >= len(lines)


def _guess_encoding(block: bytes, name: str) -> str | None:
    """Guess the encoding from the lines that are not ASCII, as the others would drown them out."""
    sample = block
    if b"\0" not in block:  # UTF-16 has NULs, and cannot be cut into lines as bytes
        sample = b"\n".join(line for line in block.splitlines() if not line.isascii())

    encoding = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=["shift_jis_2004"],  # it reads a backslash as a yen sign, and cp932 does not
        prefer_superset=True,
        compat_names=False,
    )["encoding"]
    if encoding and not encoding.startswith("utf"):
        notice_once(f"{name} is not UTF-8, and seems to be {encoding}; if it is not, set data.encoding")
    return encoding
