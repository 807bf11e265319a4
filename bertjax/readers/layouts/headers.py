"""Find where a table starts, and guess what its columns are when it has no header."""

import itertools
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
    """Yield the rows below the header, if there is one. A spreadsheet has no delimiter, and its rows may end early."""
    is_spreadsheet = delimiter is None
    sample = look_ahead(itertools.islice(lines, SAMPLE_ROWS), lambda line: sum(map(len, line[1])))
    rows = [cells for _, cells in sample]
    if is_spreadsheet:
        widest = max(map(len, rows), default=0)
        rows = [cells + [""] * (widest - len(cells)) for cells in rows]
    columns, start = _find_columns(name, rows, data, wanted)
    width = len(columns.names)
    named_width = max((index + 1 for index, column in enumerate(columns.names) if column.strip()), default=0)
    may_be_longer = delimiter == "\t" and not columns.has_header

    longer_rows = 0
    empty_lines = range(0)  # These are held back, since those at the end of the table are not rows.
    for number, cells in itertools.chain(sample[start:], lines):
        if not any(map(str.strip, cells)) and not (width == 1 and cells == [""]):  # a quoted "" is an empty text
            if cells or width == 1 or is_spreadsheet:
                empty_lines = range(number - len(empty_lines), number + 1)
            continue
        if empty_lines:
            for line in empty_lines:
                yield Row(f"{name}:{line}", columns, [""], "" if width == 1 else EMPTY)
            empty_lines = range(0)

        if len(cells) < width and (is_spreadsheet or len(cells) >= named_width):
            cells += [""] * (width - len(cells))
        is_long = len(cells) > width and _count_filled(cells[width:]) > 0
        problem = ""
        if len(cells) < width or (is_long and not may_be_longer):
            problem = _wrong_width(len(cells), columns, delimiter)
        elif is_long:
            longer_rows += 1
        elif columns.has_header and width > 1 and cells == columns.names:
            problem = REPEATED
        yield Row(f"{name}:{number}", columns, cells, problem)
    if longer_rows:
        notice_once(f"{name}: {longer_rows} rows have cells past column {width}, which are not read")


def _wrong_width(count: int, columns: Columns, delimiter: str | None) -> str:
    others = "the header has" if columns.has_header else "the others have"
    problem = f"the row has {count} cells and {others} {len(columns.names)}"
    if delimiter and count > len(columns.names):
        problem += f" (a cell that holds {delimiter!r} must be quoted)"
    return problem


def find_header(rows: Sequence[Sequence[str]], data: DataConfig) -> int | None:
    """Return the index of the first row that names columns and has at most a title above it."""
    filled = [index for index, row in enumerate(rows) if _count_filled(row)]
    with_one_name = None
    widest_above = 0
    for index in filled[:TITLE_LINES]:
        width = _count_filled(rows[index])
        names = _count_names(rows[index], rows, data)
        if names > 1:
            return index if widest_above <= width else None
        if names and with_one_name is None and (widest_above < width or not _count_filled(rows[index - 1])):
            with_one_name = index
        widest_above = max(widest_above, width)
    return with_one_name


def _count_names(row: Sequence[str], rows: Sequence[Sequence[str]], data: DataConfig) -> int:
    """Count the row's column names. A word that recurs in its column, such as "question", is a label and not one."""
    others = [other for other in rows if other != row]
    count = 0
    for column, cell in enumerate(row):
        if is_column_name(cell, data) and not any(cell in other[column : column + 1] for other in others):
            count += 1
    return count


def guess_names(rows: Sequence[Sequence[str]]) -> dict[int, str]:
    """Name the columns whose content makes them evident. Name none if the first row may be a header."""
    width = usual_width(rows)
    whole_rows = [row for row in rows if len(row) >= width and _count_filled(row)]
    columns = [[row[index].strip() for row in whole_rows] for index in range(width)]
    prose = []
    others = {}
    for index, cells in enumerate(columns):
        if is_prose(cells):
            prose.append(index)
        elif 4 * _count_filled(cells) >= 3 * len(cells):
            others[index] = cells
    if width == 1 and prose:
        starts_with_data = _count_words(columns[0][0]) > 2
    else:
        starts_with_data = any(_NUMERIC.fullmatch(cells[0]) or cells[0] in cells[1:] for cells in others.values())
    if len(prose) not in (1, 2) or not starts_with_data:
        return {}

    scores = [index for index, cells in others.items() if _are_scores(cells)]
    repeating = [index for index, cells in others.items() if _repeats(cells) and index not in scores]
    labels = [index for index in repeating if not all(map(_CODE.fullmatch, others[index]))] or repeating
    names = dict(zip(prose, ("text", "text_pair"), strict=False))
    if len(scores) == 1:
        names[scores[0]] = "score"
    if len(labels) == 1:
        names[labels[0]] = "label"
    return names


def _find_columns(name: str, rows: list[list[str]], data: DataConfig, wanted: Wanted) -> tuple[Columns, int]:
    """Return the table's columns, and the index of its first row of data."""
    width = usual_width(rows)
    if not width:
        return Columns((), data), 0
    first = next(index for index, row in enumerate(rows) if _count_filled(row))
    header = find_header(rows, data)
    if width > 1 and rows[first] == [str(number) for number in range(width)]:
        header = first  # as pandas names columns that have no names
    if header is not None:
        if header > first:
            notice_once(f"{name}: the header is {some(rows[header])}; the lines above it are taken for a title")
        return Columns(rows[header], data), header + 1

    title_length = _title_length(rows[first:])
    if width > 1 and title_length:
        notice_once(f"{name}: {some(rows[first][:1])} is taken for a title")
        first += title_length
    guessed = guess_matches(rows[first:], wanted) or guess_names(rows[first:])
    given = given_columns(data)
    if not guessed and not any(column.isdecimal() for column in given):
        missing = f"column {given[0]!r}" if given else "text column"
        start = some((cell[:40] for cell in rows[first]), 12)
        raise BertjaxError(f"{name}: no {missing} among {start}; {_remedy(rows[first:], wanted)}")
    guessed = _not_overruled(guessed, data)
    roles = "".join(f"; column {index + 1} is the {role}" for index, role in sorted(guessed.items()))
    notice_once(f"{name} has no header, so its first row is data{roles}")
    names = [guessed.get(index, str(index + 1)) for index in range(width)]
    return Columns(names, data, rows[first]), first


def _not_overruled(guessed: dict[int, str], data: DataConfig) -> dict[int, str]:
    """Return the guesses for those columns and roles that the user has not chosen."""
    chosen = {
        "text": data.text,
        "text_pair": data.text or data.text_pair,
        "label": data.label,
        "score": data.label,
        "anchor": data.text,
        "positive": data.text_pair,
    }
    keeps_negatives = not data.label and {data.text, data.text_pair} <= {None, "1", "2"}
    kept = {}
    for index, role in guessed.items():
        if chosen.get(role) or str(index + 1) in given_columns(data):
            continue
        if keeps_negatives or not role.startswith("negative"):
            kept[index] = role
    return kept


def guess_matches(rows: Sequence[Sequence[str]], wanted: Wanted) -> dict[int, str]:
    """Name columns of nothing but texts as a query, its positive and any negatives, as in MS MARCO's triples."""
    if wanted not in ("positives", "score"):
        return {}
    width = usual_width(rows)
    whole_rows = [row for row in rows if len(row) >= width and _count_filled(row)]
    while width and not any(row[width - 1].strip() for row in whole_rows):  # after a trailing delimiter
        width -= 1
    fewest_columns = 2 if wanted == "positives" else 3
    if width < fewest_columns or max(map(_count_words, whole_rows[0])) < 4:
        return {}
    queries, *passages = ([row[index].strip() for row in whole_rows] for index in range(width))
    # A query may be too short to count as prose.
    if not all(map(is_prose, passages)) or not any(_count_words(query) > 1 for query in queries):
        return {}
    negatives = [f"negative_{number}" for number in range(1, width - 1)]
    if len(negatives) == 1:
        negatives = ["negative"]
    return dict(enumerate(["anchor", "positive", *negatives]))


def _remedy(rows: Sequence[Sequence[str]], wanted: Wanted) -> str:
    """Say what to do about a table in which no column is evident."""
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
    """Count the rows of a title that no header follows. Such a title is lone cells and then a blank row."""
    previous_count = None
    for index, row in enumerate(rows[: TITLE_LINES + 1]):
        count = _count_filled(row)
        if count > 1:
            return index if previous_count == 0 else 0
        previous_count = count
    return 0


def _count_filled(row: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def _count_words(cell: str) -> int:
    """Count a cell's words. In a script that has no spaces, two characters count as a word."""
    return len(cell.split()) + len(_UNSPACED.findall(cell[:100])) // 2


def _repeats(cells: list[str]) -> bool:
    """Say whether the column has few values, most of which come more than once."""
    counts = Counter(cells)
    return 2 * sum(counts[cell] > 1 for cell in cells) > len(cells) and 3 * len(counts) <= len(cells) + 6


def _are_scores(cells: list[str]) -> bool:
    """Say whether the cells are decimal numbers. A "4,27" that repeats may as well be two labels, so it is not."""
    marks = set("".join(cells))
    return all(map(_DECIMAL.fullmatch, cells)) and ("." in marks or ("," in marks and not _repeats(cells)))


def is_prose(cells: list[str]) -> bool:
    """Say whether most cells have several words, and are either long or seldom repeated."""
    word_counts = [_count_words(cell) for cell in cells if not _NUMERIC.fullmatch(cell)]
    if 2 * sum(count > 1 for count in word_counts) <= len(cells):
        return False
    return sum(word_counts) > 4 * len(cells) or not _repeats(cells)
