"""Sentences in CoNLL columns: a word a line, and a blank line after each sentence."""

import itertools
import re
import statistics
from collections.abc import Iterator

from bertjax.base.errors import BertjaxError, about, some
from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import SENTENCE_IDS, Columns, Row, canonical
from bertjax.readers.decoding import RECORD_LIMIT, too_long
from bertjax.readers.layouts.delimited import usual_width
from bertjax.readers.sources import Source

_ENDINGS = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
_TAG = re.compile(r"O|[BIESLUM][-_]\S+|[BI]")
_COMMENT = re.compile(r"# [\w.]+ ?[=:] |# (newdoc|newpar)\b")
_ID = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U adds ranges, for contractions, and decimals, for words left unsaid
_HEADER = ("word", "token", "words", "tokens", "text"), ("tag", "label", "ner", "nertag", "tags", "labels", "nertags")
_SENTENCE = Columns(("words", "tags"), DataConfig())


def is_conll(source: Source) -> bool:
    """By the ending, by tags in the last column, or by even runs of short lines."""
    if source.suffix in _ENDINGS:
        return True
    lines = [_split(line) for line in source.head.strip().split("\n")[:1000] if not _COMMENT.match(line)]
    rows = [row for row in lines if row]
    if not rows or 2 * sum(" " in row[0] or row[0].startswith("[") for row in rows[1:]) > len(rows) - 1:
        return False
    if len(rows[0]) > 2 and canonical(rows[0][0]) in map(canonical, SENTENCE_IDS):
        return False
    width = usual_width(rows)
    if width > 1 and 2 * sum(bool(_TAG.fullmatch(row[-1])) for row in rows) > len(rows):
        return True
    is_even = 10 * sum(len(row) == width for row in rows) >= 9 * len(rows)
    has_runs = 0 < len(lines) - len(rows) <= len(rows) / 2
    if width == 1:
        return is_even and has_runs and statistics.median(len(row[0]) for row in rows) <= 7
    return is_even and has_runs and ("\t" in source.head or all(row[-1] == row[-1].upper() for row in rows))


def read_conll(source: Source, data: DataConfig, labelled: bool) -> Iterator[Row]:
    """A row of words and tags for each sentence."""
    width = usual_width(_split(line) for line in source.head.split("\n") if not _COMMENT.match(line))
    columns = Columns([str(number + 1) for number in range(width)], data, first_row=())
    for place, (origin, lines, problem) in enumerate(_sentences(source, width)):
        if place == 0 and canonical(lines[0][0]) in _HEADER[0] and canonical(lines[0][-1]) in _HEADER[1]:
            columns, lines = Columns(lines[0], data), lines[1:]
        if problem:
            yield Row(origin, problem=f"{problem}; give each word one line, with a blank line after each sentence")
        if problem or not lines:
            continue
        is_numbered = width > 2 and all(_ID.fullmatch(row[0]) for row in lines)
        word, tag = (1, 3) if is_numbered and width == 10 else (0, -1)  # CoNLL-U's word and part of speech
        with about(origin):
            word = columns.need("text", ()) if data.text else word
            tag = columns.need("label", ()) if data.label and labelled else tag
        if is_numbered and word:
            lines = [row for row in lines if row[0].isdecimal()]
        elif is_numbered and not data.text and [row[0] for row in lines[:4]] == ["1", "2", "3", "4"] and place == 0:
            raise BertjaxError(f"{origin}: the first column counts the words; set data.text and data.label to numbers")
        if labelled and width < 2:
            raise BertjaxError(f"{origin}: the words have no tags; put each word's tag after it on its line")
        yield Row(origin, _SENTENCE, ([row[word] for row in lines], [row[tag] for row in lines]))


def _sentences(source: Source, width: int) -> Iterator[tuple[str, list[list[str]], str]]:
    """Each one's origin, its lines, and what is wrong with them."""
    rows: list[list[str]] = []
    origin, problem, size = "", "", 0
    for number, line in enumerate(itertools.chain(source.lines(), "\n"), 1):
        row = _split(line)
        if not row or row[0].startswith("-DOCSTART-"):
            if rows:
                yield origin, rows, problem
            rows, problem, size = [], "", 0
        elif rows or not (_COMMENT.match(line) or (line.startswith("# ") and len(row) != width)):
            origin = origin if rows else f"{source.name}:{number}"
            rows.append([" ", *row] if line[0] in " \t" and len(row) == width - 1 else row)  # a space may be a word
            if len(rows[-1]) != width and not problem:
                origin = f"{source.name}:{number}"
                problem = f"the line has {len(row)} columns ({some(row)}) and the others have {width}"
            if (size := size + len(line)) > RECORD_LIMIT:
                raise too_long(origin, "put a blank line after each sentence")


def _split(line: str) -> list[str]:
    """At tabs if there are any, so that a word may hold a space. A no-break space can be a word."""
    if not line.strip():
        return []
    line = line.rstrip(" \t\n")
    return [cell.strip(" ") for cell in line.split("\t") if cell] if "\t" in line else re.findall("[^ ]+", line)
