"""The `[data]` keys: where the examples are, and how they are read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from bertjax.core.settings import Limit

SequenceLength = Annotated[int, Limit("of at least 5", lambda value: value >= 5)]  # a pair and its special tokens


@dataclass(frozen=True, eq=False)
class Listed:
    """Examples given in Python, in place of a file."""

    items: Any = field(repr=False)
    name: str = "texts"
    """What messages call them"""

    def __str__(self) -> str:
        return self.name


Inputs = Sequence[str | Listed]


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = ()
    eval: tuple[str, ...] = ()
    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    labels: tuple[str, ...] = ()
    max_length: SequenceLength | None = None
    pack: bool = True
