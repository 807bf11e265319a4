"""From the name of a data file to its lines."""

import codecs
import glob
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bertjax.core.data_config import Inputs
from bertjax.core.errors import BertjaxError, suggest
from bertjax.core.files import file_errors

_SAMPLES = Path(__file__).parents[1] / "samples"


@dataclass(frozen=True)
class Source:
    name: str
    """What messages call it"""
    path: Path

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    def lines(self) -> Iterator[str]:
        """Decoded lines, each ending in "\\n" whatever the file uses."""
        with file_errors("read", self.name), self.path.open("rb") as raw:
            try:
                stream = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if raw.peek().startswith(b"\x1f\x8b") else raw
                is_utf16 = stream.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                # Undecodable bytes are let through as surrogates, so that the error can name their line.
                with io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape") as text:
                    for number, line in enumerate(text, 1):
                        if "\0" in line or not is_unicode(line):
                            cause = "holds a NUL byte, so it is" if "\0" in line else "is"
                            raise BertjaxError(f"{self.name}:{number}: this {cause} not UTF-8 text; save it as UTF-8")
                        yield line
            except (EOFError, zlib.error, UnicodeError) as error:
                raise BertjaxError(f"{self.name} is damaged or cut short: {error}") from None


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def find_sources(names: Inputs) -> Iterator[Source]:
    """The files that paths, globs, `sample:NAME` and `-` (standard input) stand for."""
    for name in map(str, names):
        path = Path(name).expanduser()
        if name.startswith("sample:"):
            samples = {f"sample:{file.name}": file for file in sorted(_SAMPLES.iterdir()) if file.suffix != ".md"}
            if name not in samples:
                raise BertjaxError(f"{name} does not exist; {suggest(name, samples)}")
            yield Source(name, samples[name])
        elif name == "-" or path.is_fifo():
            with tempfile.TemporaryDirectory() as scratch:  # finding a file's layout takes more than one pass
                with (
                    Path(scratch, "input").open("wb") as copy,
                    sys.stdin.buffer if name == "-" else path.open("rb") as pipe,
                ):
                    shutil.copyfileobj(pipe, copy)
                yield Source("standard input" if name == "-" else name, Path(copy.name))
        elif path.is_dir():
            raise BertjaxError(f"{name} is a folder; name its files, as in '{Path(name, '*.txt')}'")
        elif matches := [name] if path.exists() else sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
            yield from (Source(match, Path(match).expanduser()) for match in matches)
        else:
            raise BertjaxError(f"{name} does not exist")
