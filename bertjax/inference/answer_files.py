"""Answers as JSON Lines, CSV or Parquet. The file appears whole or not at all."""

import csv
import importlib.util
import itertools
import json
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError, first_line, some
from bertjax.base.files import staged
from bertjax.base.storage import is_stream

Answers = Iterable[Mapping[str, Any]]
_Blocks = Callable[[], Iterator[list[Mapping[str, Any]]]]

_BLOCK = 4096
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+@\-\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def check(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS and not is_stream(path):
        raise BertjaxError(f"{path} must end in one of {some(_WRITERS)}")
    if path.suffix.lower() == ".parquet" and not importlib.util.find_spec("pyarrow"):
        raise BertjaxError("Parquet needs bertjax's parquet extra; run: pip install pyarrow")


def write(answers: Answers, path: Path) -> None:
    """A pipe or a device with no such ending gets JSON Lines."""
    with staged(path) as draft:
        _WRITERS.get(path.suffix.lower(), _write_lines)(answers, draft)


def _write_lines(answers: Answers, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{_as_json(answer)}\n" for answer in answers)


def _write_csv(answers: Answers, path: Path) -> None:
    with _spooled(answers) as (names, blocks), path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # or a spreadsheet that splits at ; finds new cells
        writer.writerows([map(_as_cell, names)] if names else [])
        writer.writerows([_as_cell(answer.get(name)) for name in names] for block in blocks() for answer in block)


def _write_parquet(answers: Answers, path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    with _spooled(answers) as (names, blocks):

        def tables(schema: Any = None) -> Iterator[Any]:
            return (pa.table({name: [one.get(name) for one in block] for name in names}, schema) for block in blocks())

        try:
            schema = pa.unify_schemas([pa.schema([]), *(one.schema for one in tables())], promote_options="permissive")
            with parquet.ParquetWriter(path, schema) as writer:
                for table in tables(schema):
                    writer.write_table(table)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise BertjaxError(f"Parquet needs one type a column ({first_line(error)}); write .jsonl or .csv") from None


@contextmanager
def _spooled(answers: Answers) -> Iterator[tuple[list[str], _Blocks]]:
    """A table's columns come first, and only the last answer may have one, such as `error`. So all wait on the disk."""
    names, remaining, count = dict[str, None](), iter(answers), 0
    with tempfile.TemporaryFile() as file:
        while block := list(itertools.islice(remaining, _BLOCK)):
            names |= dict.fromkeys(name for answer in block for name in answer)
            pickle.dump(block, file)
            count += 1

        def blocks() -> Iterator[list[Mapping[str, Any]]]:
            file.seek(0)
            return (pickle.load(file) for _ in range(count))

        yield list(names), blocks


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text."""
    if value is None or isinstance(value, int | float):
        return value
    text = _as_json(value) if isinstance(value, list | tuple | Mapping) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


_WRITERS = {".jsonl": _write_lines, ".csv": _write_csv, ".parquet": _write_parquet}
