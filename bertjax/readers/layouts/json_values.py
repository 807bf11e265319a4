"""Read the records of JSON Lines, and of JSON documents of any size, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.readers.columns import Row
from bertjax.readers.decoding import RECORD_LIMIT, too_long
from bertjax.readers.sources import Source

_WRAPPERS = ("data", "paragraphs")  # {"data": [records]}, and SQuAD's {"data": [{"paragraphs": [records]}]}
_SPACE = re.compile(r"\s*")
_DOCUMENT = re.compile(r"\s*(\[|\{ *\n)")
_AS_LINES = "split it, or if it is a whole table, write it as JSON Lines"
_decode = json.JSONDecoder().raw_decode


def read_json(source: Source) -> Iterator[tuple[str, Any]]:
    """Return each record, after its origin."""
    if source.suffix in (".jsonl", ".ndjson") and not _DOCUMENT.match(source.head):
        return _lines(source)
    return _Document(source).records()


def _lines(source: Source) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(source.lines(), 1):
        origin = f"{source.name}:{number}"
        try:
            yield origin, json.loads(line)
        except (ValueError, RecursionError) as error:
            if line.strip():
                yield origin, Row(origin, problem=f"not valid JSON: {getattr(error, 'msg', error)}")


def _unfolded(fields: dict[str, Any]) -> Iterator[Any]:
    """Yield the rows of a table that pandas wrote as one object, or else just the object."""
    parts = list(fields.values())
    is_split = fields.keys() - {"index"} == {"columns", "data"} and all(isinstance(part, list) for part in parts)
    is_grid = bool(parts) and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)
    if is_split:  # orient="split"
        names = [str(name) for name in fields["columns"]]
        for row in fields["data"]:
            yield dict(zip(names, row, strict=False)) if type(row) is list else row
    elif not is_grid:
        yield fields
    elif all(map(str.isdecimal, fields)) and not all(map(str.isdecimal, parts[0])):  # orient="index"
        yield from parts
    else:  # orient="columns"
        for key in parts[0]:
            yield {name: column[key] for name, column in fields.items()}


class _Document:
    """This steps over the brackets and commas around the records, and leaves each record to the `json` module."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._blocks = source.blocks()
        self._wrappers: tuple[str, ...] = _WRAPPERS
        self._text = ""
        self._position = 0
        self._last_value_size = 0
        self._counted = 0  # Lines have been counted up to this position in `_text`,
        self._line = 1  # which is on this line.

    def records(self) -> Iterator[tuple[str, Any]]:
        """Yield the records of an array, of a wrapper, or of objects that follow one another."""
        count = 0
        previous_origin = ""
        while start := self._peek():
            records = self._array(()) if start == "[" else self._record(self._wrappers)
            for origin, record in records:
                count += 1
                if origin == previous_origin:
                    yield f"{origin}, record {count}", record
                else:
                    yield origin, record
                previous_origin = origin

    def _array(self, wrappers: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        for _ in self._members("]"):
            yield from self._record(wrappers)

    def _record(self, wrappers: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """Yield the next value, or the records in it if it is an object with an array under `wrappers[0]`."""
        is_object = self._peek() == "{"
        origin = self._origin(self._position)
        if not is_object or not wrappers:
            yield origin, self._value()
            return
        fields: dict[str, Any] = {}
        is_wrapper = False
        size = 0
        for _ in self._members("}"):
            if self._peek() != '"':
                raise self._invalid(self._position, "Expecting a name in double quotes")
            key = self._value()
            self._expect(":")
            if key == wrappers[0] and self._peek() == "[" and not fields.keys() & {"text", "context", "columns"}:
                is_wrapper = True
                yield from self._array(wrappers[1:])
            else:
                fields[key] = self._value()
                size += len(key) + self._last_value_size
                if size > RECORD_LIMIT:
                    raise too_long(origin, _AS_LINES)
        if is_wrapper and fields.keys() & {"text", "context"} and wrappers == _WRAPPERS:
            problem = f"{origin}: the object has both a text and an array called {wrappers[0]}"
            raise BertjaxError(f"{problem}; if it is one record, put it on one line of a .jsonl file")
        if not is_wrapper:
            self._wrappers = ()  # so the objects that follow are records too, and can be parsed whole
            for row in _unfolded(fields):
                yield origin, row

    def _members(self, closing: str) -> Iterator[None]:
        """Step into an array or object, and pause before each member for the caller to read it."""
        self._position += 1
        if self._peek() == closing:
            self._position += 1
            return
        yield
        while self._expect("," + closing) == ",":
            yield

    def _value(self) -> Any:
        """Parse the next value, reading as many blocks as it spans."""
        self._peek()
        while True:
            try:
                value, end = _decode(self._text, self._position)
                if end < len(self._text) - 2 or not self._read_more():  # a number may go on in the next block
                    break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not may_go_on or not self._read_more():
                    raise self._invalid(error.pos, error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(self._position, str(error)) from None
        self._last_value_size = end - self._position
        if self._last_value_size > RECORD_LIMIT:
            raise too_long(self._origin(self._position), _AS_LINES)
        self._position = end
        return value

    def _expect(self, marks: str) -> str:
        """Take the next character, which must be one of `marks`."""
        mark = self._peek()
        if not mark or mark not in marks:
            raise self._invalid(self._position, f"Expecting {' or '.join(map(repr, marks))}")
        self._position += 1
        return mark

    def _peek(self) -> str:
        """Skip spaces and return the next character, or "" at the end."""
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _read_more(self) -> bool:
        """Double what is left to parse, so that a long record is parsed only a few times. Return False at the end."""
        origin = self._origin(self._position)
        left = len(self._text) - self._position
        if left > RECORD_LIMIT + 2:
            raise too_long(origin, _AS_LINES)
        enough = min(left, RECORD_LIMIT + 2 - left)
        more = ""
        for block in self._blocks:
            more += block
            if len(more) > enough:
                break
        if not more:
            return False
        self._text = self._text[self._position :] + more
        self._position = 0
        self._counted = 0
        return True

    def _origin(self, position: int) -> str:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return f"{self._name}:{self._line}"

    def _invalid(self, position: int, cause: str) -> BertjaxError:
        return BertjaxError(f"{self._origin(position)}: not valid JSON: {cause}")
