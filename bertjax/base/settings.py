"""Checked dataclasses from TOML, JSON and `key=value` pairs."""

import contextlib
import dataclasses
import difflib
import math
import os
import re
import reprlib
import tomllib
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

from bertjax.base.errors import BertjaxError, some

T = TypeVar("T")
_DEEPEST = 100
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200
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
            return parse_toml(f"value = {self}")["value"]
        except ValueError:
            pass
        try:
            return float(self)  # TOML rejects ".1"
        except ValueError:
            return {"True": True, "False": False}.get(self, str(self))


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError for whatever it cannot read."""
    if re.search(rf"(?m)^[ \t\[]*(?:[\w\"' -]+\.){{{_DEEPEST}}}", text):  # the parser's memory grows with its square
        raise ValueError("a key is nested too deeply")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("a value is nested too deeply") from None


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
    if sections := [key for key in values if key not in known and isinstance(values[key], Mapping) and values[key]]:
        inner = {f"{key}.{name}": value for key in sections for name, value in values[key].items()}
        return build(kind, {key: value for key, value in values.items() if key not in sections} | inner)
    for key in values:
        if key not in known:
            raise BertjaxError(f"unknown key {key!r}; {_nearest_key(key, list(known))}")
    return _instantiate(kind, {key: _check(key, value, known[key]) for key, value in values.items()})


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"train": {"seed": 0}}` as `{"train.seed": 0}`."""
    if prefix.count(".") > _DEEPEST:
        raise BertjaxError(f"the key {prefix:.40}... is nested too deeply")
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
        key, field = prefix + name, kind.__dataclass_fields__[name]
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if dataclasses.is_dataclass(hint):
            own = {f"{key}.{inner}": getattr(default, inner) for inner in _hints(hint) if hasattr(default, inner)}
            arguments[name] = _instantiate(hint, {**own, **values}, f"{key}.")
        elif key in values:
            arguments[name] = values[key]
        elif default is dataclasses.MISSING:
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
        except (TypeError, OverflowError, RecursionError):
            continue
    raise BertjaxError(f"{key} must be {_describe(hint)}, not {_BRIEF.repr(readings[0])}")


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for option in sorted(arguments, key=lambda option: option is not type(value)):
            with contextlib.suppress(TypeError):
                return _convert(value, option)
    if hint in (Any, object):  # as tuples, since a task must be hashable
        return _convert(value, tuple) if isinstance(value, list) else value
    if hint is types.NoneType and value is None:
        return None
    if origin is Annotated and isinstance(arguments[1], Parser):
        return arguments[1].parse(value)
    if origin is Annotated and arguments[1].holds(number := _convert(value, arguments[0])):
        return number
    if origin is Literal and value in arguments:
        return value
    if (origin or hint) in (tuple, list, Sequence):
        items = value if isinstance(value, list | tuple) else [value]
        is_fixed = origin is tuple and len(arguments) > 1 and ... not in arguments
        hints = arguments if is_fixed else (arguments[:1] or (Any,)) * len(items)
        if len(hints) == len(items):
            return (list if (origin or hint) is list else tuple)(map(_convert, items, hints))
    if (origin or hint) in (dict, Mapping) and isinstance(value, Mapping):
        return {name: _convert(item, arguments[1] if arguments else Any) for name, item in value.items()}
    if hasattr(hint, "_fields") and isinstance(value, list | tuple):  # a named tuple
        return hint(*_convert(value, tuple))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return build(hint, value)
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
    if origin is tuple and ... in arguments:
        return f"{_describe(arguments[0])} or a list of such"
    if origin in (typing.Union, types.UnionType):
        return _describe(arguments[0])
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(hint, str(hint))
