"""The records of JSON Lines and of JSON documents of any size, one at a time."""

import json
import re
from collections.abc import Iterable, Iterator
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
    """Each record, after its origin."""
    has_lines = source.suffix in (".jsonl", ".ndjson") and not _DOCUMENT.match(source.head)
    return _lines(source) if has_lines else _Document(source).records()


def _lines(source: Source) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(source.lines(), 1):
        origin = f"{source.name}:{number}"
        try:
            yield origin, json.loads(line)
        except (ValueError, RecursionError) as error:
            if line.strip():
                yield origin, Row(origin, problem=f"not valid JSON: {getattr(error, 'msg', error)}")


def _unfolded(fields: dict[str, Any]) -> Iterable[Any]:
    """The rows of a table that pandas wrote as one object, by "split", "index" or "columns"; or else the object."""
    parts, names = list(fields.values()), fields.get("columns", ())
    if fields.keys() - {"index"} == {"columns", "data"} and all(isinstance(part, list) for part in parts):
        return (dict(zip(map(str, names), row, strict=False)) if type(row) is list else row for row in fields["data"])
    if not parts or not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return [fields]
    is_by_index = all(map(str.isdecimal, fields)) and not all(map(str.isdecimal, parts[0]))
    return parts if is_by_index else ({name: column[key] for name, column in fields.items()} for key in parts[0])


class _Document:
    """Steps over the brackets and commas around the records, and leaves each record to the `json` module."""

    def __init__(self, source: Source) -> None:
        self._name, self._blocks = source.name, source.blocks()
        self._text, self._at = "", 0
        self._wrappers: tuple[str, ...] = _WRAPPERS
        self._size = 0  # of the last value
        self._line, self._counted = 1, 0  # the line of `_text[_counted]`

    def records(self) -> Iterator[tuple[str, Any]]:
        """Those of an array, of a wrapper, or of objects that follow one another."""
        count, previous = 0, ""
        while start := self._peek():
            for origin, record in self._array(()) if start == "[" else self._record(self._wrappers):
                count += 1
                yield f"{origin}, record {count}" if origin == previous else origin, record
                previous = origin

    def _array(self, wrappers: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        return (record for _ in self._members("]") for record in self._record(wrappers))

    def _record(self, wrappers: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        is_object, origin = self._peek() == "{", self._origin(self._at)
        if not is_object or not wrappers:
            yield origin, self._value()
            return
        fields: dict[str, Any] = {}
        is_wrapper, size = False, 0
        for _ in self._members("}"):
            if self._peek() != '"':
                raise self._invalid(self._at, "Expecting a name in double quotes")
            key = self._value()
            self._expect(":")
            if key == wrappers[0] and self._peek() == "[" and not fields.keys() & {"text", "context", "columns"}:
                is_wrapper = True
                yield from self._array(wrappers[1:])
            else:
                fields[key] = self._value()
                if (size := size + len(key) + self._size) > RECORD_LIMIT:
                    raise too_long(origin, _AS_LINES)
        if not is_wrapper:
            self._wrappers = ()  # so the objects that follow are records too, and can be parsed whole
            yield from ((origin, row) for row in _unfolded(fields))

    def _members(self, closing: str) -> Iterator[None]:
        self._at += 1
        if self._peek() == closing:
            self._at += 1
            return
        yield
        while self._expect("," + closing) == ",":
            yield

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
                if end < len(self._text) - 2 or not self._read_more():  # a number may go on in the next block
                    break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not may_go_on or not self._read_more():
                    raise self._invalid(error.pos, error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(self._at, str(error)) from None
        self._size = end - self._at
        if self._size > RECORD_LIMIT:
            raise too_long(self._origin(self._at), _AS_LINES)
        self._at = end
        return value

    def _expect(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise self._invalid(self._at, f"Expecting {' or '.join(map(repr, marks))}")
        self._at += 1
        return mark

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        """Double what is left to parse, so that a long record is parsed only a few times."""
        origin, left = self._origin(self._at), len(self._text) - self._at
        if left > RECORD_LIMIT + 2:
            raise too_long(origin, _AS_LINES)
        more = ""
        while len(more) <= min(left, RECORD_LIMIT + 2 - left) and (block := next(self._blocks, "")):
            more += block
        if more:
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _origin(self, at: int) -> str:
        self._line, self._counted = self._line + self._text.count("\n", self._counted, at), at
        return f"{self._name}:{self._line}"

    def _invalid(self, at: int, cause: str) -> BertjaxError:
        return BertjaxError(f"{self._origin(at)}: not valid JSON: {cause}")
