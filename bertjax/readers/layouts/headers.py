"""Where a table starts, and what its columns are when no header says."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import EMPTY, REPEATED, Columns, Row, Wanted, given_columns, is_column_name
from bertjax.readers.layouts.delimited import TITLE_LINES, RawRow, look_ahead, usual_width

SAMPLE_ROWS = 1000
_NUMERIC = re.compile(r"[+-]?\d[\d.,;| ]*")
_DECIMAL = re.compile(r"[+-]?\d+([.,]\d+)?")
_CODE = re.compile(r"[^\W\d]\S*\d\S*")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]")  # Thai, Lao, Japanese and Chinese


def named_rows(
    name: str, lines: Iterator[RawRow], data: DataConfig, delimiter: str | None, wanted: Wanted
) -> Iterator[Row]:
    """The rows below the header, if there is one. A spreadsheet has no delimiter, and its rows may end early."""
    sample = look_ahead(itertools.islice(lines, SAMPLE_ROWS), lambda line: sum(map(len, line[1])))
    rows = [cells for _, cells in sample]
    if delimiter is None:
        widest = max(map(len, rows), default=0)
        rows = [cells + [""] * (widest - len(cells)) for cells in rows]
    columns, start, has_header = _find_columns(name, rows, data, wanted)
    width, longer = len(columns.names), 0
    named = max((index + 1 for index, name in enumerate(columns.names) if name.strip()), default=0)
    empty = range(0)  # held back, as those at the end of the table are no rows
    for number, cells in itertools.chain(sample[start:], lines):
        if not _filled(cells) and not (width == 1 and cells == [""]):  # a quoted "" is an empty text
            empty = range(number - len(empty), number + 1) if cells or width == 1 or not delimiter else empty
            continue
        for at in empty:
            yield Row(f"{name}:{at}", columns, [""], "" if width == 1 else EMPTY)
        if len(cells) < width and (delimiter is None or len(cells) >= named):
            cells += [""] * (width - len(cells))
        empty, problem = range(0), REPEATED if has_header and width > 1 and cells == columns.names else ""
        is_long = len(cells) > width and _filled(cells[width:]) > 0
        if len(cells) < width or (is_long and (has_header or delimiter != "\t")):
            hint = f" (a cell that holds {delimiter!r} must be quoted)" if delimiter and is_long else ""
            others = "the header has" if has_header else "the others have"
            problem = f"the row has {len(cells)} cells and {others} {width}{hint}"
        longer += is_long and not problem
        yield Row(f"{name}:{number}", columns, cells, problem)
    if longer:
        notice_once(f"{name}: {longer} rows have cells past column {width}, which are not read")


def find_header(rows: Sequence[Sequence[str]], data: DataConfig) -> int | None:
    """The first row that names columns and has at most a title above it."""
    filled = [index for index, row in enumerate(rows) if _filled(row)]
    with_one_name = None
    for place, index in enumerate(filled[:TITLE_LINES]):
        row, others = rows[index], [other for other in rows if other != rows[index]]
        names = sum(  # a word that recurs in its column is a label, such as "question", in a table with no header
            is_column_name(cell, data) and not any(cell in other[column : column + 1] for other in others)
            for column, cell in enumerate(row)
        )
        widest_above = max((_filled(rows[above]) for above in filled[:place]), default=0)
        if names > 1:
            return index if widest_above <= _filled(row) else None
        if names and with_one_name is None and (widest_above < _filled(row) or not _filled(rows[index - 1])):
            with_one_name = index
    return with_one_name


def guess_names(rows: Sequence[Sequence[str]]) -> dict[int, str]:
    """Names for the columns whose content makes them evident. Empty if the first row may be a header."""
    width = usual_width(rows)
    whole = [row for row in rows if len(row) >= width and _filled(row)]
    columns = {index: [row[index].strip() for row in whole] for index in range(width)}
    prose = [index for index, cells in columns.items() if is_prose(cells)]
    full = (index for index, cells in columns.items() if 4 * _filled(cells) >= 3 * len(cells))
    others = {index: columns[index] for index in full if index not in prose}
    starts_with_data = any(_NUMERIC.fullmatch(cells[0]) or cells[0] in cells[1:] for cells in others.values())
    if width == 1 and prose:
        starts_with_data = _words(columns[0][0]) > 2
    if len(prose) not in (1, 2) or not starts_with_data:
        return {}
    scores = [index for index, cells in others.items() if _are_scores(cells)]
    few = [index for index, cells in others.items() if _repeats(cells) and index not in scores]
    labels = [index for index in few if not all(map(_CODE.fullmatch, others[index]))] or few
    names = dict(zip(prose, ("text", "text_pair"), strict=False))
    if len(scores) == 1:
        names[scores[0]] = "score"
    if len(labels) == 1:
        names[labels[0]] = "label"
    return names


def _find_columns(name: str, rows: list[list[str]], data: DataConfig, wanted: Wanted) -> tuple[Columns, int, bool]:
    """The columns, the first row of data, and whether there is a header."""
    header, width = find_header(rows, data), usual_width(rows)
    first = next((index for index, row in enumerate(rows) if _filled(row)), 0)
    if not width:
        return Columns((), data), 0, True
    if width > 1 and rows[first] == [str(number) for number in range(width)]:
        header = first  # as pandas names columns that have no names
    if header is not None:
        if header > first:
            notice_once(f"{name}: the header is {some(rows[header])}; the lines above it are taken for a title")
        return Columns(rows[header], data), header + 1, True
    if width > 1 and (title := _title_length(rows[first:])):
        notice_once(f"{name}: {some(rows[first][:1])} is taken for a title")
        first += title
    guessed = guess_matches(rows[first:], wanted) or guess_names(rows[first:])
    given = given_columns(data)
    if not guessed and not any(column.isdecimal() for column in given):
        row = some((cell[:40] for cell in rows[first]), 12)
        cause = f"no {f'column {given[0]!r}' if given else 'text column'} among {row}"
        raise BertjaxError(f"{name}: {cause}; {_remedy(rows[first:], wanted)}")
    chosen = {"text": data.text, "text_pair": data.text or data.text_pair, "label": data.label, "score": data.label}
    chosen |= {"anchor": data.text, "positive": data.text_pair}
    guessed = {at: role for at, role in guessed.items() if not chosen.get(role) and str(at + 1) not in given}
    if data.label or {data.text, data.text_pair} - {None, "1", "2"}:
        guessed = {at: role for at, role in guessed.items() if not role.startswith("negative")}
    found = "".join(f"; column {index + 1} is the {role}" for index, role in sorted(guessed.items()))
    notice_once(f"{name} has no header, so its first row is data{found}")
    return Columns([guessed.get(index, str(index + 1)) for index in range(width)], data, rows[first]), first, False


def guess_matches(rows: Sequence[Sequence[str]], wanted: Wanted) -> dict[int, str]:
    """Nothing but texts are a query, its positive and any negatives, as in MS MARCO's triples. A query may be short."""
    width = usual_width(rows)
    whole = [row for row in rows if len(row) >= width and _filled(row)]
    while width and not any(row[width - 1].strip() for row in whole):  # after a trailing delimiter
        width -= 1
    if width < {"positives": 2, "score": 3}.get(wanted, math.inf) or max(map(_words, whole[0])) < 4:
        return {}
    queries, *passages = ([row[index].strip() for row in whole] for index in range(width))
    if not all(map(is_prose, passages)) or not any(_words(query) > 1 for query in queries):
        return {}
    negatives = ["negative"] if width == 3 else [f"negative_{number}" for number in range(1, width - 1)]
    return dict(enumerate(["anchor", "positive", *negatives]))


def _remedy(rows: Sequence[Sequence[str]], wanted: Wanted) -> str:
    """For a table in which no column is evident."""
    if wanted == "id":
        options = "`bertjax search` also takes the text's name or number in --corpus-text or --query-text"
        return f"give it a header that calls two columns id and text ({options})"
    if wanted != "positives":
        return "set data.text and data.label to the columns' names, or to their numbers if there is no header"
    if all(_NUMERIC.fullmatch(cell) or _CODE.fullmatch(cell) for row in rows for cell in row if cell.strip()):
        return "if these are ids, set data.queries and data.corpus to the files of their texts"
    if usual_width(rows) > 2:
        return "give it a header that calls the columns anchor, positive and, if there is one, negative"
    return "set data.text and data.text_pair to the columns' names, or to their numbers if there is no header"


def _title_length(rows: Sequence[Sequence[str]]) -> int:
    """Where no header marks its end, a title is lone cells and then a blank row."""
    counts = "".join(str(min(_filled(row), 2)) for row in rows[: TITLE_LINES + 1])
    return title.end() if (title := re.match("[01]*0(?=2)", counts)) else 0


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def _words(cell: str) -> int:
    return len(cell.split()) + len(_UNSPACED.findall(cell[:100])) // 2


def _repeats(cells: list[str]) -> bool:
    """Whether most values come more than once."""
    counts = Counter(cells)
    return 2 * sum(counts[cell] > 1 for cell in cells) > len(cells) and 3 * len(counts) <= len(cells) + 6


def _are_scores(cells: list[str]) -> bool:
    """A repeated "4,27" may as well be two labels."""
    marks = set("".join(cells))
    return all(map(_DECIMAL.fullmatch, cells)) and ("." in marks or ("," in marks and not _repeats(cells)))


def is_prose(cells: list[str]) -> bool:
    words = [_words(cell) for cell in cells if not _NUMERIC.fullmatch(cell)]
    return 2 * sum(count > 1 for count in words) > len(cells) and (sum(words) > 4 * len(cells) or not _repeats(cells))
