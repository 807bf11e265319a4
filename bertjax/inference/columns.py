"""An input's columns: those that the model was trained on, if it has them, and those that go into the answers."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from bertjax.base.errors import BertjaxError, about
from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.task import Record
from bertjax.readers.columns import TEXTS, Columns, Row, canonical, is_column_name
from bertjax.readers.rows import noting_rows
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import read_rows
from bertjax.tasks.base import Task

_TOGETHER = ("text", "text_pair"), ("label",)
_ANSWER_KEYS = "label", "labels", "score", "scores", "entities", "words", "tags", "answer", "error", "truncated"


class Kept:
    """Cells that wait for their rows' answers. A row that lacks a column, but for the first, gets None."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._waiting, self._is_checked = names, deque[list[Any]](), False

    def watch(self, records: Iterator[Record]) -> Iterator[Record]:
        return noting_rows(records, self._note)

    def beside(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, cell in zip(self._names, self._waiting.popleft(), strict=True):
            kept[f"input_{name}" if name in _ANSWER_KEYS or name in answer else name] = cell
        return kept | dict(answer)

    def _note(self, row: Row) -> None:
        if not (self._is_checked or row.problem):
            with about(row.origin):
                for name in self._names:
                    row.columns.find((), name)
            self._is_checked = True
        self._waiting.append([_cell(row, name) for name in self._names])


def _cell(row: Row, name: str) -> Any:
    with suppress(BertjaxError, LookupError, TypeError):
        return row.cells[row.columns.find((), name)]  # type: ignore[index]
    return None


@contextmanager
def reading(task: Task, files: Inputs, data: DataConfig, remembered: Mapping[str, Any]) -> Iterator[Iterator[Record]]:
    """Give the records that the task predicts for, from the remembered columns if the files have them."""
    with fitted(files, data, remembered) as (files, data):
        yield task.read(files, dataclasses.replace(data, corpus=(), queries=()), labelled=False)


@contextmanager
def fitted(files: Inputs, data: DataConfig, remembered: Mapping[str, Any]) -> Iterator[tuple[Inputs, DataConfig]]:
    """What to read, and `data` with the remembered columns that it leaves open and the first file has."""
    unset = {key: column for key, column in remembered.items() if getattr(data, key) is None}
    groups = [group for keys in _TOGETHER if (group := {key: unset[key] for key in keys if key in unset})]
    if not groups:
        yield files, data
        return
    first = files[0]
    if isinstance(first, Listed) and isinstance(first.items, Iterator):
        first = dataclasses.replace(first, items=list(first.items))
    with closing(find_sources([first], data.encoding)) as sources:  # type: ignore[type-var]
        source = next(sources)
        found = {key: column for group in groups if _has(source, data, group) for key, column in group.items()}
        name = str(source.whole_file()) if source.pipe else source.name  # a pipe cannot be opened twice
        try:
            yield [name if source.pipe else first, *files[1:]], dataclasses.replace(data, **found)
        except BertjaxError as error:
            raise BertjaxError(str(error).replace(name, source.name)) from None


def _has(source: Source, data: DataConfig, wanted: Mapping[str, Any]) -> bool:
    if any(column.isdecimal() for column in wanted.values()):  # every file has a first column
        plain = _columns(source, data)
        if plain and plain._first_row is None and _is_usual(plain):
            return False
    with suppress(BertjaxError):
        columns = _columns(source, dataclasses.replace(data, **wanted))
        return columns is not None and all(columns.find((), column) is not None for column in wanted.values())
    return False


def _no_names(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    return {"text": item}


def _is_usual(columns: Columns) -> bool:
    usual = [name for name in columns.canonical if is_column_name(name, DataConfig())]
    return len(usual) > 1 or any(name in map(canonical, TEXTS) for name in usual)


def _columns(source: Source, data: DataConfig) -> Columns | None:
    """What is wrong with a file is for its task's reader to say."""
    with suppress(BertjaxError, StopIteration):
        return next(row.columns for row in read_rows(source, data, False, _no_names) if row.cells)
    return None
