"""From a file's bytes to its text, a block at a time."""

import bz2
import codecs
import functools
import gzip
import io
import lzma
import re
import sys
from collections.abc import Iterator
from typing import Any

from bertjax.base.errors import BertjaxError, reported_as, require
from bertjax.base.notices import notice

RECORD_LIMIT = 16_000_000
"""Characters in one line, row, sentence or JSON record"""

_BLOCK = 1 << 16
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNMARKED = {"utf-16-le": re.compile(rb"([^\0]\0){4}"), "utf-16-be": re.compile(rb"(\0[^\0]){4}")}
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{4}")  # Western words never have four accented letters in a row

notice_once = functools.lru_cache(notice)  # a run reads each file several times


def too_long(origin: str, remedy: str = "split it") -> BertjaxError:
    return BertjaxError(f"{origin}: the record is longer than the limit of {RECORD_LIMIT:,} characters; {remedy}")


def is_unicode(text: str) -> bool:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return False
    return True


def decode(raw: io.BufferedReader, name: str) -> Iterator[str]:
    """The text, with "\\n" for every line ending. Blocks end with a line, unless it is a long one."""
    stream = _decompressed(raw, name)
    line = 1
    # Undecodable bytes are let through as surrogates, so that their line can be mended or named.
    with (
        reported_as(f"{name} is damaged or cut short"),
        io.TextIOWrapper(stream, _encoding(stream.peek()), "surrogateescape") as text,
    ):
        while block := text.read(_BLOCK) + text.readline(_BLOCK):
            if "\0" in block or not is_unicode(block):
                lines = enumerate(block.split("\n"), line)
                block = "\n".join(_as_windows_1252(one, f"{name}:{number}") for number, one in lines)
                notice_once(f"{name} is not UTF-8; reading it as Windows-1252")
            line += block.count("\n")
            yield block


def _decompressed(raw: io.BufferedReader, name: str) -> Any:
    start = raw.peek()
    if start.startswith(b"\x1f\x8b"):
        return io.BufferedReader(gzip.GzipFile(fileobj=raw))
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.open(raw)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(raw)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        return require(module, "backports.zstd", f"reading {name}").open(raw)
    return raw


def _encoding(start: bytes) -> str:
    marked = (encoding for mark, encoding in _ENCODINGS.items() if start.startswith(mark))
    unmarked = (encoding for encoding, pattern in _UNMARKED.items() if pattern.match(start))
    return next(marked, None) or next(unmarked, "utf-8-sig")


def _as_windows_1252(line: str, origin: str) -> str:
    if "\0" in line:
        raise BertjaxError(f"{origin}: this holds a NUL byte, so it is not UTF-8 text; save it as UTF-8")
    if is_unicode(line):
        return line
    raw = line.encode(errors="surrogateescape")
    strays = len(raw) - len(line.encode(errors="ignore"))
    decoded = re.sub("[\0-\x7f\udc80-\udcff]", "", line)
    is_damaged_utf8 = len(decoded) > strays or decoded.encode("cp1252", "ignore")
    mended = raw.decode("cp1252", "replace")
    if is_damaged_utf8 or _OTHER_SCRIPT.search(raw) or "\ufffd" in mended:
        raise BertjaxError(f"{origin}: this is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return mended
