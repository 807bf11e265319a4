"""Read sentences in CoNLL columns: a word a line, and a blank line after each sentence."""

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
_WORD_HEADERS = ("word", "token", "words", "tokens", "text")
_TAG_HEADERS = ("tag", "label", "ner", "nertag", "tags", "labels", "nertags")
_SENTENCE = Columns(("words", "tags"), DataConfig())


def is_conll(source: Source) -> bool:
    """Recognize CoNLL by the file's ending, by tags in the last column, or by even runs of short lines."""
    if source.suffix in _ENDINGS:
        return True
    lines = [_split(line) for line in source.head.strip().split("\n")[:1000] if not _COMMENT.match(line)]
    rows = [row for row in lines if row]
    if not rows:
        return False
    not_words = sum(" " in row[0] or row[0].startswith("[") for row in rows[1:])
    if 2 * not_words >= len(rows):
        return False
    if len(rows[0]) > 2 and canonical(rows[0][0]) in map(canonical, SENTENCE_IDS):  # a table with a word a row
        return False

    width = usual_width(rows)
    tagged = sum(bool(_TAG.fullmatch(row[-1])) for row in rows)
    if width > 1 and 2 * tagged > len(rows):
        return True
    is_even = 10 * sum(len(row) == width for row in rows) >= 9 * len(rows)
    blank_lines = len(lines) - len(rows)
    if not is_even or not 0 < blank_lines <= len(rows) / 2:
        return False
    if width == 1:
        return statistics.median(len(row[0]) for row in rows) <= 7
    return "\t" in source.head or all(row[-1] == row[-1].upper() for row in rows)


def read_conll(source: Source, data: DataConfig, labelled: bool) -> Iterator[Row]:
    """Yield a row of words and tags for each sentence."""
    width = usual_width(_split(line) for line in source.head.split("\n") if not _COMMENT.match(line))
    columns = Columns([str(number + 1) for number in range(width)], data, first_row=())
    for index, (origin, lines, problem) in enumerate(_sentences(source, width)):
        if index == 0 and canonical(lines[0][0]) in _WORD_HEADERS and canonical(lines[0][-1]) in _TAG_HEADERS:
            columns = Columns(lines[0], data)
        if columns.has_header:  # files that were joined have it more than once
            lines = [line for line in lines if line != columns.names]
        if problem:
            yield Row(origin, problem=f"{problem}; give each word one line, with a blank line after each sentence")
            continue
        if not lines:
            continue

        is_numbered = width > 2 and all(_ID.fullmatch(line[0]) for line in lines)
        word_column = 0
        tag_column = -1
        if is_numbered and width == 10:  # CoNLL-U's word and part of speech
            word_column = 1
            tag_column = 3
        with about(origin):
            if data.text:
                word_column = columns.need("text", ())
            if data.label and labelled:
                tag_column = columns.need("label", ())

        if is_numbered and word_column > 0:
            lines = _without_ranges(lines)
        elif is_numbered and index == 0 and not data.text and [line[0] for line in lines[:4]] == ["1", "2", "3", "4"]:
            raise BertjaxError(f"{origin}: the first column counts the words; set data.text and data.label to numbers")
        if labelled and width < 2:
            raise BertjaxError(f"{origin}: the words have no tags; put each word's tag after it on its line")
        words = [line[word_column] for line in lines]
        tags = [line[tag_column] for line in lines]
        yield Row(origin, _SENTENCE, (words, tags))


def _without_ranges(lines: list[list[str]]) -> list[list[str]]:
    """Drop CoNLL-U's contractions and unsaid words. Those stand among words that are counted from 1."""
    counted = [line for line in lines if line[0].isdecimal()]
    return counted if counted and counted[0][0] == "1" else lines


def _sentences(source: Source, width: int) -> Iterator[tuple[str, list[list[str]], str]]:
    """Yield each sentence's origin, its lines split into cells, and what is wrong with them, if anything."""
    rows: list[list[str]] = []
    origin = ""
    problem = ""
    size = 0
    for number, line in enumerate(itertools.chain(source.lines(), ["\n"]), 1):
        row = _split(line)
        if not row or row[0].startswith("-DOCSTART-"):
            if rows:
                yield origin, rows, problem
            rows = []
            problem = ""
            size = 0
            continue
        if not rows:
            is_comment = _COMMENT.match(line) or (line.startswith("# ") and len(row) != width)
            if is_comment:
                continue
            origin = f"{source.name}:{number}"
        if line[0] in " \t" and len(row) == width - 1:  # a space may be a word
            row = [" ", *row]
        rows.append(row)
        if len(row) != width and not problem:
            origin = f"{source.name}:{number}"
            problem = f"the line has {len(row)} columns ({some(row)}) and the others have {width}"
        size += len(line)
        if size > RECORD_LIMIT:
            raise too_long(origin, "put a blank line after each sentence")


def _split(line: str) -> list[str]:
    """Split a line at its tabs, so that a word may hold a space, or else at its spaces."""
    if not line.strip():
        return []
    line = line.rstrip(" \t\n")
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t") if cell]
    return re.findall("[^ ]+", line)  # and not str.split, since a no-break space can be a word
