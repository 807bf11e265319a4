"""The parts of a checkpoint that bertjax does not run. Without them it is another model, which may only be trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from bertjax.base.errors import BertjaxError

_collected: ContextVar[list[str] | None] = ContextVar("unrun", default=None)
_MOST_NAMED = 4


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Yield a list that gains each part which a reader reports within the block."""
    parts: list[str] = []
    token = _collected.set(parts)
    try:
        yield parts
    finally:
        _collected.reset(token)


def report(part: str) -> None:
    """Note that a reader has met this part. Outside `collecting` nothing could remember it, so it is refused."""
    parts = _collected.get()
    if parts is None:
        raise BertjaxError(f"bertjax does not run {part}")
    if part not in parts:
        parts.append(part)


def describe(parts: Sequence[str]) -> str:
    """Name the first few parts, and count the rest."""
    description = "; ".join(parts[:_MOST_NAMED])
    if len(parts) > _MOST_NAMED:
        description += f"; and {len(parts) - _MOST_NAMED} more"
    return description


def refuse(parts: Sequence[str]) -> None:
    """Refuse to answer with a model that has such parts, or to write it where they would be forgotten."""
    if parts:
        raise BertjaxError(
            f"bertjax does not run {describe(parts)}. What is left would answer as another model, so it does not "
            "predict, embed, save or export. You can fine-tune it with `bertjax train`, and use the result"
        )
