"""The rows of a test collection's files, many of which have no header."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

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
    """Documents or queries. `names` and `ids` are the usual names of their columns."""
    layout = find_layout(source, data)
    if layout in ("delimited", "text"):
        if trec.is_tagged(source):
            return trec.tagged_rows(source, data)
        names = [data.text] if data.text and not data.text.isdecimal() else names
        ids = [id_column] if id_column and not id_column.isdecimal() else ids
        if header := _header(source, ids, names) or (layout == "delimited" and _header(source, names)):
            data = dataclasses.replace(data, text=data.text or header[-1])
        elif not _header(source, ids) and (rows := _rows_with_no_header(source, data, layout == "text")):
            return rows
    rows = read_rows(source, data, False, lambda item, _: dict(zip(("id", "text"), item, strict=False)), "id")
    return with_paths(rows, [id_column])


def judgement_rows(source: Source, data: DataConfig) -> Iterator[Row]:
    """With no header, a line is TREC's `query iteration document grade`, that without its iteration, or a triple."""
    is_lines = find_layout(source, data) in ("delimited", "text")
    if not is_lines or (header := _header(source, QUERY_IDS, DOCUMENT_IDS)):
        query, document = header if is_lines else (QUERY_IDS[0], DOCUMENT_IDS[0])
        keys = dataclasses.replace(data, text=query, text_pair=document)  # by which the header is found
        rows = read_rows(source, keys, False, lambda item, _: dict(zip(("qid", "did", "score"), item, strict=False)))
        return (one for row in rows for one in _one_positive_a_row(row))
    delimiter = delimited.find_delimiter(source, data)
    if source.suffix == ".csv" or delimited.usual_width(delimited.preview(source, "\t")) > 2:
        sample = delimited.preview(source, delimiter)
        lines = delimited.split(source, delimiter)
    else:
        sample = [line.split() for line in source.head.split("\n")]
        lines = ((number, line.split()) for number, line in enumerate(source.lines(), 1))
    sample = _filled(sample)
    names: tuple[str, ...] = ("query-id", "corpus-id", "score")
    if delimited.usual_width(sample) > 3:
        names = ("query-id", "iteration", "corpus-id", "score")
    elif 2 * sum(_is_another_id(row[2], row[1]) for row in sample if len(row) == 3) > len(sample):
        names = ("query-id", "corpus-id", NEGATIVE_IDS)
    return _fixed_rows(source, lines, Columns(names, data))


def _one_positive_a_row(row: Row) -> list[Row]:
    """Tevatron's second version lists the ids of a query's passages."""
    if row.problem or not isinstance(positives := cells.nested(row.get("positive_document_ids")), list):
        return [row]
    if not positives:
        return [row._replace(problem=NO_POSITIVE)]
    shared = {"query-id": row.get(*QUERY_IDS), NEGATIVE_IDS: cells.nested(row.get("negative_document_ids")) or []}
    return [row_of(row.origin, shared | {"corpus-id": positive}, row.columns.data) for positive in positives]


def _rows_with_no_header(source: Source, data: DataConfig, is_plain: bool) -> Iterator[Row] | None:
    """None for what is read as any other table or plain text is."""
    if not all(map(str.isdecimal, given_columns(data))):
        return None
    delimiter = "\t" if is_plain else delimited.find_delimiter(source, data)
    rows = _filled(delimited.preview(source, delimiter))
    width = delimited.usual_width(rows)
    if width == 1 and not data.text and _are_numbered([row[0] for row in rows]):
        return _fixed_rows(source, _numbered_lines(source), Columns(("id", "text"), data))
    if width < 2:
        return None
    if names := _evident_names([row for row in rows if len(row) == width], data):
        return _fixed_rows(source, delimited.split(source, delimiter), Columns(names, data))
    if is_plain and 10 * sum(len(row) == width for row in rows) >= 9 * len(rows):
        cause = (
            f"{source.name} has columns between tabs and no header, and starts {some(cell[:40] for cell in rows[0])}"
        )
        raise BertjaxError(f"{cause}; give it a header that calls two of them id and text")
    return None


def _evident_names(rows: list[list[str]], data: DataConfig) -> list[str]:
    """MS MARCO has an id and a text, or an id, an address, a title and a text. DPR has a question and its answers."""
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
    prose = [at for at in range(1, len(columns)) if headers.is_prose(columns[at])]
    rest = [at for at in range(1, len(columns)) if not all(cell.startswith("http") for cell in columns[at])]
    if len(rest) == 2 and rest[1] in prose and len("".join(columns[rest[0]])) < len("".join(columns[rest[1]])):
        names[rest[0]] = "title"
        names[rest[1]] = "text"
        return names
    if len(prose) != 1:
        return []
    names[prose[0]] = "text"
    return names


def _are_ids(column: list[str]) -> bool:
    ids = {cell for cell in column if len(cell.split()) == 1 and re.search(r"\d", cell)}
    return 2 * len(ids) > len(column)


def _is_another_id(cell: str, document: str) -> bool:
    """Whether it is written as the document's id is, and cannot be a grade."""
    is_alike = re.sub(r"\d+", "0", cell.strip()) == re.sub(r"\d+", "0", document.strip())
    number = cells.whole_number(cell)
    return is_alike and (number is None or number > _HIGHEST_GRADE)


def _are_numbered(lines: list[str]) -> bool:
    """As in `1:first query`, and not as in `9:30 breakfast`."""
    found = [int(match[1]) for line in lines if (match := _NUMBERED_LINE.match(line))]
    is_time = all(re.match(r"\d\d?:\d\d\b", line) for line in lines)
    return len(found) == len(lines) > 1 and found == sorted(set(found)) and not is_time


def _numbered_lines(source: Source) -> Iterator[delimited.RawRow]:
    for number, line in enumerate(source.lines(), 1):
        match = _NUMBERED_LINE.match(line)
        yield number, list(match.groups()) if match else [line.strip()]


def _header(source: Source, *kinds: Sequence[str]) -> list[str]:
    """A name of each kind, from the first line that has them all and is not a row like those above it."""
    for delimiter in delimited.DELIMITERS:
        above = 0
        for row in delimited.possible_headers(source, delimiter):
            written = {canonical(cell.strip(' "')) for cell in row}
            found = [next((name for name in names if canonical(name) in written), "") for names in kinds]
            filled = sum(bool(cell.strip()) for cell in row)
            if all(found) and (above < filled or len(kinds) > 1):
                return found
            above = max(above, filled)
    return []


def _fixed_rows(source: Source, lines: Iterator[delimited.RawRow], columns: Columns) -> Iterator[Row]:
    rule = f"with no header, a row must be {', '.join(columns.names)}"
    for number, row in lines:
        row = row[: max(len(_trimmed(row)), len(columns.names))]
        problem = "" if _trimmed(row) else EMPTY
        if not problem and len(row) != len(columns.names):
            problem = f"{rule}, and this one has {len(row)} cells"
        elif not problem and columns.names[0].endswith("id") and len(row[0].split()) > 1:
            problem = f"{rule}, and {row[0][:40]!r} does not look like an id"
        yield Row(f"{source.name}:{number}", columns, row, problem)


def _filled(rows: list[list[str]]) -> list[list[str]]:
    return [trimmed for row in rows if (trimmed := _trimmed(row))]


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0)]
