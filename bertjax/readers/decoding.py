"""From a file's bytes to its text, a block at a time."""

import bz2
import codecs
import functools
import gzip
import io
import itertools
import lzma
import re
import sys
from collections.abc import Iterator
from typing import Any

import charset_normalizer

from bertjax.base.errors import BertjaxError, reported_as, require
from bertjax.base.notices import notice

RECORD_LIMIT = 16_000_000
"""Characters in one line, row, sentence or JSON record"""

_BLOCK = 1 << 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_CODE_PAGES = ["cp1252", "gb18030", "cp932", "cp949", "cp950", "cp1251"]  # that Excel saves in, the likeliest first

notice_once = functools.lru_cache(notice)  # a run reads each file several times


def too_long(origin: str, remedy: str = "split it") -> BertjaxError:
    return BertjaxError(f"{origin}: the record is longer than the limit of {RECORD_LIMIT:,} characters; {remedy}")


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def check_unpacked(name: str, size: int, packed: int, is_streamed: bool) -> None:
    """No real data set shrinks a hundredfold. What is held in memory whole gets less grace than what streams past."""
    if size > 100 * packed + (16 if is_streamed else 4) * RECORD_LIMIT:
        raise BertjaxError(f"{name} unpacks from {packed:,} bytes to {size:,}, over the limit; save it as plain CSV")


def decode(raw: io.BufferedReader, name: str, encoding: str | None, keep_ends: bool) -> Iterator[str]:
    """The text, with "\\n" for every line ending unless `keep_ends`. The first block that is not ASCII settles it."""
    stream, line, decoder = _decompressed(raw, name), 1, None
    newlines = io.IncrementalNewlineDecoder(None, translate=not keep_ends)
    with reported_as(f"{name} is damaged or cut short"):
        for block in itertools.chain(iter(lambda: stream.read(_BLOCK) + stream.readline(_BLOCK), b""), [b""]):
            check_unpacked(name, stream.tell(), raw.tell(), is_streamed=True)
            if not decoder and (encoding or not block.isascii() or b"\0" in block):
                encoding = encoding or _find_encoding(block, name)
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")  # so that the line can be named
            text = decoder.decode(block, final=not block) if decoder else block.decode()
            text = text.removeprefix("\ufeff") if line == 1 else text
            if "\0" in text or not is_unicode(text):
                line += re.split("[\0\ud800-\udfff]", text, maxsplit=1)[0].count("\n")
                cause = f"is not {encoding} text" + " (it holds a NUL byte)" * is_unicode(text)
                raise BertjaxError(f"{name}:{line}: this {cause}; save it as UTF-8, or set data.encoding")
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


def _find_encoding(block: bytes, name: str) -> str:
    """Only the lines that are not ASCII are judged, as a few of them would be lost among the rest."""
    if marked := [encoding for encoding, marks in _MARKS.items() if block.startswith(marks)]:
        return marked[0]
    whole = block if len(block) < 2 * _BLOCK else block.rstrip(bytes(range(128, 256)))  # it may end in mid-character
    lines = [line for line in whole.splitlines() if not line.isascii()]
    sample, usual = b"\n".join(lines), _CODE_PAGES
    if block[:64].count(0) > 1:
        sample, usual = block[: len(block) // 2 * 2], ["utf_16_le", "utf_16_be"]
    elif 2 * sum(is_unicode(line.decode(errors="surrogateescape")) for line in lines) >= len(lines):
        return "UTF-8"
    found = charset_normalizer.from_bytes(sample, threshold=0.6, cp_isolation=usual, preemptive_behaviour=False)
    # A short file fits many. Its own order then favours two bytes a character even for a lone accent.
    ranks = {one: m.chaos if m.multi_byte_usage > 0.25 else 1 for m in found for one in m.could_be_from_charset}
    if best := min((one for one in usual if one in ranks), key=ranks.__getitem__, default=None):
        notice_once(f"{name} is not UTF-8, and seems to be {best}; if it is not, set data.encoding")
    return best or "UTF-8"
