"""Messages for the person running the program. They go to standard error through the `bertjax` logger."""

import logging
import sys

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
