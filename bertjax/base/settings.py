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
_BRIEF.maxstring = 200
_BRIEF.maxother = 200
_TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
NOT_A_KEY = {"is_key": False}
"""A field that no config sets has this as its metadata."""


class Limit(NamedTuple):
    """A condition on a key's value, with the words that an error gives for it."""

    wording: str
    holds: Callable[[Any], bool]


class Parser(NamedTuple):
    """A key's own way to read a value. `parse` raises TypeError if it cannot."""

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
        """Return the number, boolean or list that the text spells, or else the text."""
        try:
            return parse_toml(f"value = {self}")["value"]
        except ValueError:
            pass
        try:
            return float(self)  # TOML rejects ".1"
        except ValueError:
            return {"True": True, "False": False}.get(self, str(self))


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, and raise ValueError for whatever cannot be read."""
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
    """Return a decorator that adds each of `other`'s fields to a dataclass, with None as its default."""
    fields = [(name, hint | None, None) for name, hint in _hints(other).items()]
    return lambda cls: dataclasses.make_dataclass(cls.__name__, fields, bases=(cls,), frozen=True)


def build(cls: type[T], values: Mapping[str, Any]) -> T:
    """Make an instance of a dataclass from dotted keys or nested tables. Unknown keys and wrong types are errors."""
    hints = dict(_keys(cls))
    sections = [key for key, value in values.items() if key not in hints and isinstance(value, Mapping) and value]
    if sections:
        flatter = {key: value for key, value in values.items() if key not in sections}
        for section in sections:
            for name, value in values[section].items():
                flatter[f"{section}.{name}"] = value
        return build(cls, flatter)
    for key in values:
        if key not in hints:
            raise BertjaxError(f"unknown key {key!r}; {_nearest_key(key, list(hints))}")
    return _instantiate(cls, {key: _check(key, value, hints[key]) for key, value in values.items()})


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten `{"train": {"seed": 0}}` to `{"train.seed": 0}`."""
    if prefix.count(".") > _DEEPEST:
        raise BertjaxError(f"the key {prefix:.40}... is nested too deeply")
    flat = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat.update(dotted(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _hints(cls: Any) -> dict[str, Any]:
    """Return the type of each field that a config may set."""
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.metadata != NOT_A_KEY}


def _keys(cls: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its type. A field that is itself a dataclass is a section."""
    for name, hint in _hints(cls).items():
        if dataclasses.is_dataclass(hint):
            yield from _keys(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


def _instantiate(cls: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """Make a dataclass and its sections from checked values. A section starts from its field's default."""
    arguments = {}
    for name, hint in _hints(cls).items():
        key = prefix + name
        default = _default_of(cls.__dataclass_fields__[name])
        if dataclasses.is_dataclass(hint):
            defaults = {f"{key}.{inner}": getattr(default, inner) for inner in _hints(hint) if hasattr(default, inner)}
            arguments[name] = _instantiate(hint, {**defaults, **values}, f"{key}.")
        elif key in values:
            arguments[name] = values[key]
        elif default is dataclasses.MISSING:
            raise BertjaxError(f"{key} is missing")
    return cls(**arguments)


def _default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def _nearest_key(key: str, known: list[str]) -> str:
    """Suggest a key. One in the wrong section is as likely as a misspelt one, so last components are compared too."""

    def likeness(candidate: str) -> float:
        whole = difflib.SequenceMatcher(None, key, candidate).ratio()
        last = difflib.SequenceMatcher(None, key.rpartition(".")[2], candidate.rpartition(".")[2]).ratio()
        return whole + last

    return f"did you mean {max(known, key=likeness)!r}?"


def _check(key: str, value: Any, hint: Any) -> Any:
    """Return the value as the key's type. One from the command line is tried as a literal, and then as text."""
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
    """Return the value as this type, or raise TypeError."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    container = origin or hint
    if origin in (typing.Union, types.UnionType):
        return _convert_union(value, arguments)
    if origin is Annotated:
        return _convert_annotated(value, arguments[0], arguments[1])
    if origin is Literal and value in arguments:
        return value
    if hint in (Any, object):  # lists become tuples, since a task must be hashable
        return _convert(value, tuple) if isinstance(value, list) else value
    if container in (tuple, list, Sequence):
        return _convert_sequence(value, container, arguments)
    if container in (dict, Mapping) and isinstance(value, Mapping):
        item_hint = arguments[1] if arguments else Any
        return {name: _convert(item, item_hint) for name, item in value.items()}
    if hasattr(hint, "_fields") and isinstance(value, list | tuple):  # a named tuple
        return hint(*_convert(value, tuple))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return build(hint, value)
    return _convert_scalar(value, hint)


def _convert_union(value: Any, options: Sequence[Any]) -> Any:
    """Try the value's own type first, and then the others in their order."""
    for option in sorted(options, key=lambda option: option is not type(value)):
        with contextlib.suppress(TypeError):
            return _convert(value, option)
    raise TypeError


def _convert_annotated(value: Any, hint: Any, rule: Limit | Parser) -> Any:
    if isinstance(rule, Parser):
        return rule.parse(value)
    converted = _convert(value, hint)
    if not rule.holds(converted):
        raise TypeError
    return converted


def _convert_sequence(value: Any, container: Any, arguments: tuple[Any, ...]) -> Any:
    """Convert each item. A lone value stands for a sequence of one."""
    items = value if isinstance(value, list | tuple) else [value]
    has_fixed_length = container is tuple and len(arguments) > 1 and ... not in arguments
    if has_fixed_length:
        hints = arguments
    else:
        item_hint = arguments[0] if arguments else Any
        hints = (item_hint,) * len(items)
    if len(hints) != len(items):
        raise TypeError
    converted = list(map(_convert, items, hints))
    return converted if container is list else tuple(converted)


def _convert_scalar(value: Any, hint: Any) -> Any:
    """A boolean is no number, and a number converts only if it is finite and nothing is lost."""
    if hint is types.NoneType and value is None:
        return None
    if hint is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool):
        if hint is bool:
            return value
        raise TypeError
    if hint is int and isinstance(value, Integral):
        return int(value)
    if hint in (int, float) and isinstance(value, Real) and math.isfinite(value) and hint(value) == value:
        return hint(value)
    raise TypeError


def _describe(hint: Any) -> str:
    """Put a type in words, to follow "must be"."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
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
    return _TYPE_WORDS.get(hint, str(hint))
