"""The `[data]` keys: where the examples are, and how they are read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from bertjax.base.settings import Limit, Parser

SequenceLength = Annotated[int, Limit("of at least 5", lambda value: value >= 5)]  # a pair and its special tokens


@dataclass(frozen=True, eq=False)
class Listed:
    """Examples given in Python, in place of a file."""

    items: Any = field(repr=False)
    name: str = "texts"
    """What messages call them"""
    labelled: bool = False
    """Whether tuples end with a label even when none is asked for"""

    def __str__(self) -> str:
        return self.name


Inputs = Sequence[str | Listed]


def by_rows(items: Any) -> Any:
    """A pandas table iterates over its column names, which would pass for texts or files."""
    return items.to_dict("records") if hasattr(items, "iloc") and hasattr(items, "columns") else items


def _inputs(key: str) -> Parser:
    def parse(value: Any) -> tuple[str | Listed, ...]:
        value = by_rows(value)
        items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if all(isinstance(item, str | os.PathLike | Listed) for item in items):
            return tuple(item if isinstance(item, Listed) else os.fspath(item) for item in items)
        if isinstance(items[0], Mapping | tuple | list):
            return (Listed(items, key, labelled=True),)
        raise TypeError

    return Parser("a file, a list of files, or a list of examples as dicts or tuples", parse)


def _column(value: Any) -> str:
    if isinstance(value, str) or (type(value) is int and value >= 1):
        return str(value)
    raise TypeError


Column = Annotated[str, Parser("a column's name, or its number from 1", _column)]


@dataclass(frozen=True)
class DataConfig:
    train: Annotated[tuple[str | Listed, ...], _inputs("data.train")] = ()
    eval: Annotated[tuple[str | Listed, ...], _inputs("data.eval")] = ()
    text: Column | None = None
    text_pair: Column | None = None
    label: Column | None = None
    labels: tuple[str, ...] = ()
    skip_bad_rows: bool = False
    max_length: SequenceLength | None = None
    pack: bool = True
