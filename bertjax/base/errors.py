"""The error that users can act on."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class BertjaxError(Exception):
    """A problem with the user's input or machine. The message names the cause and, where there is one, the remedy."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Make errors name the file or folder that they concern."""
    try:
        yield
    except BertjaxError as error:
        raise BertjaxError(str(error) if str(subject) in str(error) else f"{subject}: {error}") from None


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known name, or else the choices."""
    names = list(known)
    if nearest := difflib.get_close_matches(wrong, names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {some(names, 12)}"


def some(names: Iterable[object], limit: int = 4) -> str:
    """The first few names, so that a message stays on one line."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest
