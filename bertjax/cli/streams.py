"""Standard output and error, which may be a full disk or a terminal."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from bertjax.base.errors import BertjaxError

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def escaped(line: str) -> str:
    """Return the line with control codes spelt as in JSON, which itself leaves some that terminals obey."""
    return _CONTROLS.sub(lambda code: f"\\u{ord(code[0]):04x}", line)


@contextmanager
def guarded() -> Iterator[None]:
    """Make results that cannot be written an error. Messages that cannot be are dropped, and the work goes on."""
    streams = sys.stdout, sys.stderr
    try:
        with redirect_stdout(_Guarded(sys.stdout, _refuse)), redirect_stderr(_Guarded(sys.stderr, lambda _: None)):
            yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # or else Python fails on what is left as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Guarded:
    """A stream that hands its errors to `on_error`."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_error = on_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            self._on_error(error)


def _refuse(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):
        raise error
    raise BertjaxError(f"cannot write to standard output: {error.strerror or error}") from None
