"""Checked dataclasses from TOML, JSON and `key=value` pairs."""

import dataclasses
import difflib
import math
import os
import tomllib
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

from bertjax.base.errors import BertjaxError, some

T = TypeVar("T")
NOT_A_KEY = {"is_key": False}
"""The metadata of a field that no config sets"""


class Limit(NamedTuple):
    wording: str
    holds: Callable[[Any], bool]


class Parser(NamedTuple):
    """For a key that has its own way to read a value. `parse` raises TypeError if it cannot."""

    wording: str
    parse: Callable[[Any], Any]


Count = Annotated[int, Limit("of at least 1", lambda value: value >= 1)]
Natural = Annotated[int, Limit("of at least 0", lambda value: value >= 0)]
Uint32 = Annotated[int, Limit("from 0 to 4294967295", lambda value: 0 <= value < 2**32)]
Positive = Annotated[float, Limit("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Limit("of at least 0", lambda value: value >= 0)]
Rate = Annotated[float, Limit("from 0 to below 1", lambda value: 0 <= value < 1)]
Share = Annotated[float, Limit("from 0 to 1", lambda value: 0 <= value <= 1)]


class Typed(str):
    """A value typed on the command line. It is text or a TOML literal, whichever its key needs."""

    def literal(self) -> Any:
        try:
            return tomllib.loads(f"value = {self}")["value"]
        except tomllib.TOMLDecodeError:
            pass
        try:
            return float(self)  # TOML rejects ".1"
        except ValueError:
            return {"True": True, "False": False}.get(self, str(self))


class Extended:
    """The base of a dataclass that gains fields at run time."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def with_optional_fields_of(other: type) -> Callable[[type], type]:
    """A decorator that adds each of `other`'s fields to a dataclass, with None as its default."""
    fields = [(name, hint | None, None) for name, hint in _hints(other).items()]
    return lambda kind: dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), frozen=True)


def build(kind: type[T], values: Mapping[str, Any]) -> T:
    """An instance of the dataclass `kind` from dotted keys. Unknown keys and ill-typed values are errors."""
    known = dict(_keys(kind))
    for key in values:
        if key not in known:
            raise BertjaxError(f"unknown key {key!r}; {_nearest_key(key, list(known))}")
    return _instantiate(kind, {key: _check(key, value, known[key]) for key, value in values.items()})


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"train": {"seed": 0}}` as `{"train.seed": 0}`."""
    flat = {}
    for key, value in table.items():
        flat.update(dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def _hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.metadata != NOT_A_KEY}


def _keys(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, hint in _hints(kind).items():
        if dataclasses.is_dataclass(hint):
            yield from _keys(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


def _instantiate(kind: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    arguments = {}
    for name, hint in _hints(kind).items():
        key = prefix + name
        if dataclasses.is_dataclass(hint):
            arguments[name] = _instantiate(hint, values, f"{key}.")
        elif key in values:
            arguments[name] = values[key]
        elif kind.__dataclass_fields__[name].default is dataclasses.MISSING:
            raise BertjaxError(f"{key} is missing")
    return kind(**arguments)


def _nearest_key(key: str, known: list[str]) -> str:
    """A key in the wrong section is as likely as a misspelt one, so last components are compared too."""

    def likeness(candidate: str) -> float:
        pairs = (key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return f"did you mean {max(known, key=likeness)!r}?"


def _check(key: str, value: Any, hint: Any) -> Any:
    readings = [value]
    if isinstance(value, Typed):
        readings = [value.literal(), str(value)]
    for reading in readings:
        try:
            return _convert(reading, hint)
        except TypeError:
            continue
    raise BertjaxError(f"{key} must be {_describe(hint)}, not {readings[0]!r:.200}")


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # always `X | None`
        return None if value is None else _convert(value, arguments[0])
    if origin is Annotated and isinstance(arguments[1], Parser):
        return arguments[1].parse(value)
    if origin is Annotated and arguments[1].holds(number := _convert(value, arguments[0])):
        return number
    if origin is Literal and value in arguments:
        return value
    if origin is tuple:
        return tuple(_convert(item, arguments[0]) for item in (value if isinstance(value, list | tuple) else [value]))
    if hint is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool):
        if hint is bool:
            return value
    elif hint is int and isinstance(value, Integral):
        return int(value)
    elif hint in (int, float) and isinstance(value, Real) and math.isfinite(value) and hint(value) == value:
        return hint(value)
    raise TypeError


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated and isinstance(arguments[1], Parser):
        return arguments[1].wording
    if origin is Annotated:
        return f"{_describe(arguments[0])} {arguments[1].wording}"
    if origin is Literal:
        return f"one of {some(arguments, len(arguments))}"
    if origin is tuple:
        return f"{_describe(arguments[0])} or a list of such"
    if origin is not None:
        return _describe(arguments[0])
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(hint, str(hint))
