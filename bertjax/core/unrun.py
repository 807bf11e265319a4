"""The parts of a checkpoint that bertjax does not run. Without them it is another model, which may only be trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from bertjax.base.errors import BertjaxError

_found: ContextVar[list[str] | None] = ContextVar("unrun", default=None)
_MOST_NAMED = 4


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Gives a list that gains each part which a reader reports within the block."""
    parts: list[str] = []
    token = _found.set(parts)
    try:
        yield parts
    finally:
        _found.reset(token)


def report(part: str) -> None:
    """A reader has met this part. Where no checkpoint is being read that could remember it, it is refused at once."""
    parts = _found.get()
    if parts is None:
        raise BertjaxError(f"bertjax does not run {part}")
    if part not in parts:
        parts.append(part)


def describe(parts: Sequence[str]) -> str:
    rest = f"; and {len(parts) - _MOST_NAMED} more" if len(parts) > _MOST_NAMED else ""
    return "; ".join(parts[:_MOST_NAMED]) + rest


def refuse(parts: Sequence[str]) -> None:
    """For whatever would answer with the model, or write it where the parts would be forgotten."""
    if parts:
        raise BertjaxError(
            f"bertjax does not run {describe(parts)}. What is left would answer as another model, so it does not "
            "predict, embed, save or export. You can fine-tune it with `bertjax train`, and use the result"
        )
