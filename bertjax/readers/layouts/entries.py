"""Read the rows of a test collection's files, many of which have no header."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.core.data_config import DataConfig
from bertjax.readers import cells
from bertjax.readers.columns import EMPTY, NO_POSITIVE, Columns, Row, canonical, given_columns, row_of
from bertjax.readers.layouts import delimited, headers, trec
from bertjax.readers.paths import with_paths
from bertjax.readers.sources import Source
from bertjax.readers.tables import find_layout, read_rows

DOCUMENT_IDS = ("corpus-id", "doc_id", "document_id", "docno", "passage_id", "pid", "did")
QUERY_IDS = ("query-id", "qid", "question_id", "topic_id")
NEGATIVE_IDS = "negative-ids"

_HIGHEST_GRADE = 100
_NUMBERED_LINE = re.compile(r"(\d{1,9}):(?:[1-4]:)?(.*)")  # the Million Query track adds a priority


def text_rows(
    source: Source, data: DataConfig, names: Sequence[str], ids: Sequence[str], id_column: str | None
) -> Iterator[Row]:
    """Return the rows of documents or queries. `names` and `ids` are the usual names of their columns."""
    layout = find_layout(source, data)
    if layout in ("delimited", "text"):
        if trec.is_tagged(source):
            return trec.tagged_rows(source, data)
        if data.text and not data.text.isdecimal():
            names = [data.text]
        if id_column and not id_column.isdecimal():
            ids = [id_column]
        header = _header(source, ids, names)
        if not header and layout == "delimited":
            header = _header(source, names)
        if header:
            data = dataclasses.replace(data, text=data.text or header[-1])
        elif not _header(source, ids):
            rows = _rows_with_no_header(source, data, is_plain=layout == "text")
            if rows is not None:
                return rows
    return with_paths(read_rows(source, data, False, _name_entry, "id"), [id_column])


def judgement_rows(source: Source, data: DataConfig) -> Iterator[Row]:
    """Return the rows of judgements, each for one query and one document."""
    header = [QUERY_IDS[0], DOCUMENT_IDS[0]]
    if find_layout(source, data) in ("delimited", "text"):
        header = _header(source, QUERY_IDS, DOCUMENT_IDS)
        if not header:
            return _judgements_with_no_header(source, data)
    data = dataclasses.replace(data, text=header[0], text_pair=header[1])  # so that the table's reader finds it too
    rows = read_rows(source, data, False, _name_judgement)
    return itertools.chain.from_iterable(map(_one_positive_a_row, rows))


def _name_entry(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    return dict(zip(("id", "text"), item, strict=False))


def _name_judgement(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    return dict(zip(("qid", "did", "score"), item, strict=False))


def _judgements_with_no_header(source: Source, data: DataConfig) -> Iterator[Row]:
    """Read lines of TREC's `query iteration document grade`, of that without its iteration, or of three ids."""
    delimiter = delimited.find_delimiter(source, data)
    if source.suffix == ".csv" or delimited.usual_width(delimited.preview(source, "\t")) > 2:
        sample = delimited.preview(source, delimiter)
        lines = delimited.split(source, delimiter)
    else:
        sample = [line.split() for line in source.head.split("\n")]
        lines = ((number, line.split()) for number, line in enumerate(source.lines(), 1))
    sample = _trimmed_rows(sample)
    if delimited.usual_width(sample) > 3:
        names = ["query-id", "iteration", "corpus-id", "score"]
    elif 2 * sum(_is_another_id(row[2], row[1]) for row in sample if len(row) == 3) > len(sample):
        names = ["query-id", "corpus-id", NEGATIVE_IDS]
    else:
        names = ["query-id", "corpus-id", "score"]
    return _fixed_rows(source, lines, Columns(names, data))


def _one_positive_a_row(row: Row) -> list[Row]:
    """Split a row of Tevatron's second version, which lists the ids of a query's passages."""
    if row.problem:
        return [row]
    positives = cells.nested(row.get("positive_document_ids"))
    if not isinstance(positives, list):
        return [row]
    if not positives:
        return [row._replace(problem=NO_POSITIVE)]
    shared = {"query-id": row.get(*QUERY_IDS), NEGATIVE_IDS: cells.nested(row.get("negative_document_ids")) or []}
    return [row_of(row.origin, shared | {"corpus-id": positive}, row.columns.data) for positive in positives]


def _rows_with_no_header(source: Source, data: DataConfig, is_plain: bool) -> Iterator[Row] | None:
    """Return the rows of ids and texts, or None if the source is to be read as any other table or text."""
    if not all(map(str.isdecimal, given_columns(data))):
        return None
    delimiter = "\t" if is_plain else delimited.find_delimiter(source, data)
    rows = _trimmed_rows(delimited.preview(source, delimiter))
    width = delimited.usual_width(rows)
    if width == 1 and not data.text and _are_numbered([row[0] for row in rows]):
        return _fixed_rows(source, _numbered_lines(source), Columns(("id", "text"), data))
    if width < 2:
        return None
    whole_rows = [row for row in rows if len(row) == width]
    names = _evident_names(whole_rows, data)
    if names:
        return _fixed_rows(source, delimited.split(source, delimiter), Columns(names, data))
    if is_plain and 10 * len(whole_rows) >= 9 * len(rows):
        start = some(cell[:40] for cell in rows[0])
        cause = f"{source.name} has columns between tabs and no header, and starts {start}"
        raise BertjaxError(f"{cause}; give it a header that calls two of them id and text")
    return None


def _evident_names(rows: list[list[str]], data: DataConfig) -> list[str]:
    """Name the columns by their content, or return no names.

    MS MARCO has an id and a text, or an id, an address, a title and a text. DPR has a question and its answers.
    """
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    names = [str(number) for number in range(1, len(columns) + 1)]
    if not _are_ids(columns[0]) or data.text == "1":
        has_answers = len(columns) == 2 and all(re.fullmatch(r"\[.*\]", cell) for cell in columns[1])
        return ["text", "answers"] if has_answers else []
    names[0] = "id"
    if data.text:
        return names
    if len(columns) == 2:
        return ["id", "text"]
    after_id = range(1, len(columns))
    prose = [index for index in after_id if headers.is_prose(columns[index])]
    not_addresses = [index for index in after_id if not all(cell.startswith("http") for cell in columns[index])]
    if len(not_addresses) == 2:
        title, text = not_addresses
        if text in prose and sum(map(len, columns[title])) < sum(map(len, columns[text])):
            names[title] = "title"
            names[text] = "text"
            return names
    if len(prose) != 1:
        return []
    names[prose[0]] = "text"
    return names


def _are_ids(column: list[str]) -> bool:
    """Say whether most cells are distinct single words that hold a digit."""
    ids = {cell for cell in column if len(cell.split()) == 1 and re.search(r"\d", cell)}
    return 2 * len(ids) > len(column)


def _is_another_id(cell: str, document: str) -> bool:
    """Say whether the cell is written as the document's id is, and cannot be a grade."""
    is_alike = re.sub(r"\d+", "0", cell.strip()) == re.sub(r"\d+", "0", document.strip())
    number = cells.whole_number(cell)
    return is_alike and (number is None or number > _HIGHEST_GRADE)


def _are_numbered(lines: list[str]) -> bool:
    """Say whether the lines have rising numbers, as in `1:first query` but not `9:30 breakfast`."""
    numbers = [int(match[1]) for match in map(_NUMBERED_LINE.match, lines) if match]
    are_times = all(re.match(r"\d\d?:\d\d\b", line) for line in lines)
    return len(numbers) == len(lines) > 1 and numbers == sorted(set(numbers)) and not are_times


def _numbered_lines(source: Source) -> Iterator[delimited.RawRow]:
    for number, line in enumerate(source.lines(), 1):
        match = _NUMBERED_LINE.match(line)
        yield number, list(match.groups()) if match else [line.strip()]


def _header(source: Source, *choices: Sequence[str]) -> list[str]:
    """Return one name from each of `choices`, out of the first line that has them all, or else no names."""
    for delimiter in delimited.DELIMITERS:
        widest_above = 0
        for row in delimited.possible_headers(source, delimiter):
            written = {canonical(cell.strip(' "')) for cell in row}
            present = [[name for name in names if canonical(name) in written] for names in choices]
            width = sum(bool(cell.strip()) for cell in row)
            # One name may be a word in a row of data, which is no wider than the rows above it.
            if all(present) and (widest_above < width or len(choices) > 1):
                return [names[0] for names in present]
            widest_above = max(widest_above, width)
    return []


def _fixed_rows(source: Source, lines: Iterator[delimited.RawRow], columns: Columns) -> Iterator[Row]:
    """Yield rows that must have exactly these columns."""
    rule = f"with no header, a row must be {', '.join(columns.names)}"
    width = len(columns.names)
    starts_with_id = columns.names[0].endswith("id")
    for number, row in lines:
        filled_width = len(_trimmed(row))
        row = row[: max(filled_width, width)]
        problem = ""
        if not filled_width:
            problem = EMPTY
        elif len(row) != width:
            problem = f"{rule}, and this one has {len(row)} cells"
        elif starts_with_id and len(row[0].split()) > 1:
            problem = f"{rule}, and {row[0][:40]!r} does not look like an id"
        yield Row(f"{source.name}:{number}", columns, row, problem)


def _trimmed_rows(rows: list[list[str]]) -> list[list[str]]:
    return [_trimmed(row) for row in delimited.filled_rows(rows)]


def _trimmed(row: list[str]) -> list[str]:
    """Return the row without the blank cells at its end."""
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return row[:end]
