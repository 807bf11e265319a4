"""Messages for the person running the program. They go to standard error, and obey the `bertjax` logger."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bertjax.base.errors import printable

with warnings.catch_warnings(action="ignore"):  # in a notebook without ipywidgets, the plain bar does well
    from tqdm.auto import tqdm

_is_quiet = False


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def status(message: str) -> None:
    """Say what is going on."""
    _logger().info("\n".join(map(printable, message.split("\n"))))


def notice(message: str) -> None:
    """Say that something was guessed, cut or replaced."""
    _logger().warning("notice: %s", printable(message))


def _logger() -> logging.Logger:
    """A copy of the program's `bertjax` logger with our defaults added, so that the original is never changed."""
    theirs = logging.getLogger("bertjax")
    ours = logging.Logger(theirs.name, theirs.level or logging.INFO)
    ours.handlers = [_AboveProgressBar(), *theirs.handlers]
    ours.filters = theirs.filters
    ours.disabled = theirs.disabled or _is_quiet
    return ours


@contextmanager
def quiet(is_quiet: bool = True) -> Iterator[None]:
    global _is_quiet
    was_quiet, _is_quiet = _is_quiet, _is_quiet or is_quiet
    try:
        yield
    finally:
        _is_quiet = was_quiet


def progress_bar(**options: Any) -> tqdm:
    """A log file gets a line now and then, not ten a second."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(mininterval=0.1 if is_watched else 15, maxinterval=60, **options)
