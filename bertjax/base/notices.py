"""Messages for the person running the program. They go to standard error through the `bertjax` logger."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

with warnings.catch_warnings(action="ignore"):  # in a notebook without ipywidgets, the plain bar does well
    from tqdm.auto import tqdm


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


_logger = logging.getLogger("bertjax")
_logger.addHandler(_AboveProgressBar())
_logger.setLevel(logging.INFO)
_logger.propagate = False


def status(message: str) -> None:
    """Say what is going on."""
    _logger.info(message)


def notice(message: str) -> None:
    """Say that something was guessed, cut or replaced."""
    _logger.warning("notice: %s", message)


@contextmanager
def quiet(is_quiet: bool = True) -> Iterator[None]:
    level = _logger.level
    _logger.setLevel(logging.ERROR if is_quiet else level)
    try:
        yield
    finally:
        _logger.setLevel(level)


def progress_interval() -> float:
    """Seconds between a progress bar's updates. A log file gets a line now and then, not ten a second."""
    return 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15
