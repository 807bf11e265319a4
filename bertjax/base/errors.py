"""The error that users can act on, and help with wording it."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# What a terminal obeys or cannot encode: control codes, changes of direction, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class BertjaxError(Exception):
    """A problem with the user's input or machine. The message names the cause and, where there is one, the remedy.

    Examples:
        >>> try:
        ...     bertjax.load(folder, {"train.epoch": 1})
        ... except bertjax.BertjaxError as error:
        ...     print("did you mean 'train.epochs'?" in str(error))
        True
    """

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


def printable(text: str) -> str:
    """Return one line that is safe for a terminal, with each control code spelt as in Python."""
    return _UNPRINTABLE.sub(lambda code: ascii(code[0])[1:-1], text)


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Make errors name the file or folder that they concern."""
    try:
        yield
    except BertjaxError as error:
        message = str(error)
        if str(subject) not in message:
            message = f"{subject}: {message}"
        raise BertjaxError(message) from None


@contextmanager
def reported_as(message: str) -> Iterator[None]:
    """Turn any error into ours, for a library that may raise anything, as parsers and HTTP clients do."""
    try:
        yield
    except BertjaxError:
        raise
    except Exception as error:
        raise BertjaxError(f"{message}: {first_line(error)}") from None


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its class's name if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(module: str, packages: str, purpose: str) -> Any:
    """Import an optional library. `packages` is what to install, separated by spaces."""
    try:
        return importlib.import_module(module)
    except ImportError:
        needed = " and ".join(packages.split())
        raise BertjaxError(f"{purpose} needs {needed}; run `pip install {packages}`") from None


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return the end of an error message: the nearest known name, or else the choices."""
    names = list(known)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {some(names, 12)}"


def some(names: Iterable[object], limit: int = 4) -> str:
    """List the first few names, so that a message stays on one line."""
    quoted = [repr(name) for name in names]
    listed = ", ".join(quoted[:limit])
    if len(quoted) > limit:
        listed += f" and {len(quoted) - limit} more"
    return listed
