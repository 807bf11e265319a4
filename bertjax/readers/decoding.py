"""From a file's bytes to its text, a block at a time."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import sys
from collections.abc import Iterator
from typing import Any

import chardet

from bertjax.base.errors import BertjaxError, reported_as, require
from bertjax.base.notices import notice_once

RECORD_LIMIT = 16_000_000
"""Characters in one line, row, sentence or JSON record"""

_BLOCK = 1 << 16
_SAMPLE = 1 << 20  # bytes that an encoding is told by
_SURROGATE = re.compile("[\ud800-\udfff]")


def too_long(origin: str, remedy: str = "split it") -> BertjaxError:
    return BertjaxError(f"{origin}: the record is longer than the limit of {RECORD_LIMIT:,} characters; {remedy}")


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def check_unpacked(name: str, size: int, packed: int, is_streamed: bool) -> None:
    """No real data set shrinks a hundredfold. What is held in memory whole gets less grace than what streams past."""
    if size > 100 * packed + (16 if is_streamed else 4) * RECORD_LIMIT:
        remedy = "unpack it, or save it as plain CSV"
        raise BertjaxError(f"{name} unpacks from {packed:,} bytes to {size:,}, over the limit; {remedy}")


def decode(raw: io.BufferedReader, name: str, encoding: str | None, keep_ends: bool) -> Iterator[str]:
    """The text, with "\\n" for every line ending unless `keep_ends`. The first block that is not ASCII settles it."""
    stream, line, decoder = _decompressed(raw, name), 1, None
    newlines = io.IncrementalNewlineDecoder(None, translate=not keep_ends)
    with reported_as(f"{name} is damaged or cut short"):
        for block in itertools.chain(iter(lambda: stream.read(_BLOCK) + stream.readline(_BLOCK), b""), [b""]):
            check_unpacked(name, stream.tell(), raw.tell(), is_streamed=True)
            if not decoder and (encoding or not block.isascii() or b"\0" in block):
                if not encoding and not _is_utf8(block):
                    block += stream.read(_SAMPLE) + stream.readline(_BLOCK)
                    encoding = _guess_encoding(block, name)
                encoding = encoding or "UTF-8"
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")  # so that the line can be named
            text = decoder.decode(block, final=not block) if decoder else block.decode()
            text = text.removeprefix("\ufeff") if line == 1 else text
            if "\0" in text or not is_unicode(text):
                line += re.split("[\0\ud800-\udfff]", text, maxsplit=1)[0].count("\n")
                if is_unicode(text):
                    raise BertjaxError(f"{name}:{line}: this is not text, as it holds a NUL byte; remove the byte")
                remedy = "mend the line, or if the whole file has another encoding, set data.encoding"
                raise BertjaxError(f"{name}:{line}: this is not {encoding} text; {remedy}")
            line += text.count("\n")
            yield newlines.decode(text, final=not block)


def _decompressed(raw: io.BufferedReader, name: str) -> Any:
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
    """Also if a few lines are damaged. Those are errors, and no reason to read all the others in another way."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block)
    lines = [line for line in text.split("\n") if not line.isascii()]
    return "\0" not in text[:64] and 2 * sum(map(is_unicode, lines)) >= len(lines)


def _guess_encoding(block: bytes, name: str) -> str | None:
    """ASCII lines are left out, as they would drown the few that tell. UTF-16, with its NULs, is not cut into lines."""
    sample = block if b"\0" in block else b"\n".join(line for line in block.splitlines() if not line.isascii())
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
