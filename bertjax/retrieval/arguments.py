"""Checks of what a Python caller hands to an index."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.readers.decoding import is_unicode


def as_text(value: Any, where: str) -> str:
    """Return the value as a plain string, or refuse it under the name `where`."""
    if not (isinstance(value, str) and is_unicode(value)):
        raise BertjaxError(f"{where} must be a string, not {value!r:.60}")
    return str(value)


def as_texts(values: Any, name: str) -> list[str]:
    """Return the values as a list of strings. One string stands for a list of it."""
    return [as_text(value, f"{name}[{index}]") for index, value in enumerate(as_list(values, name))]


def as_list(values: Any, name: str) -> list[Any]:
    """Return the values as a list. One string or number stands for a list of it."""
    if isinstance(values, str | Integral | float):
        return [values]
    if hasattr(values, "iloc") and hasattr(values, "columns"):  # it would give its columns' names
        raise BertjaxError(f"{name} must be a list, not a table; give one of its columns")
    if isinstance(values, Mapping | bytes) or not isinstance(values, Iterable):
        raise BertjaxError(f"{name} must be a list, not {values!r:.60}")
    return list(values)


def check_count(value: Any, name: str) -> None:
    """Refuse anything but a whole number of at least 1."""
    if not isinstance(value, Integral) or value < 1:
        raise BertjaxError(f"{name} must be a whole number of at least 1, not {value!r}")
