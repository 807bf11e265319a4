"""Raw text as cells: the form of a tokenized corpus, in memory and on disk.

A cell is `2 * (token id + 1)`, plus 1 where the token starts a line. Two cells of 0, a gap, come before each document:
as many as a sequence has special tokens. Any stretch of cells thus explains itself, and a corpus needs no index.
"""

import array
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from tokenizers import Encoding, decoders

from bertjax.base.errors import BertjaxError
from bertjax.base.prefetch import prefetch
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.tokenizer import Tokenizer
from bertjax.data import ragged
from bertjax.data.ragged import offsets_of
from bertjax.readers.records import is_plain_text, records_in
from bertjax.readers.sources import Source, find_sources

GAP = 2
# The tokenizer takes some fifty bytes of memory a character, and gives each line to one core.
_CHUNK_CHARACTERS = 2**20
_LONGEST_LINE = 2**15
_COST_OF_A_LINE = 16  # characters; a short line costs more than its text


class Line(NamedTuple):
    starts_document: bool
    text: str
    follows_break: bool = False
    """Whether a line break came before it. None does at the start of a document, or inside a very long line."""


class Counts(NamedTuple):
    tokens: int
    documents: int
    lines: int

    @classmethod
    def of(cls, cells: np.ndarray) -> Self:
        tokens = int(np.count_nonzero(cells))
        return cls(tokens, (len(cells) - tokens) // GAP, int(np.count_nonzero(cells & 1)))

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> Self:
        return cls(*map(sum, zip(cls(0, 0, 0), *parts, strict=True)))

    @property
    def cells(self) -> int:
        return self.tokens + GAP * self.documents


def read_lines(files: Inputs, data: DataConfig, document_start: str | None, line_breaks: bool = True) -> Iterator[Line]:
    """In plain text a blank line ends a document, unless `document_start` is given. In a table each record is one."""
    try:
        pattern = None if document_start is None else re.compile(document_start)
    except re.error as error:
        raise BertjaxError(f"pretrain.document_start is not a regular expression: {error}") from None
    for source in find_sources(files, data.encoding):
        is_new = True
        lines = _text_lines(source, pattern) if is_plain_text(source, data) else _record_lines(source, data)
        for begins, text in lines:
            is_new |= begins
            if text and not text.isspace():
                follows_break = line_breaks and not is_new
                parts = (text,) if len(text) <= _LONGEST_LINE else _wrap(text)
                for part in parts:
                    yield Line(is_new, part, follows_break)
                    is_new = follows_break = False


def in_chunks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    return ragged.in_chunks(lines, lambda line: len(line.text) + _COST_OF_A_LINE, _CHUNK_CHARACTERS)


def tokenize(chunks: Iterable[list[Line]], tokenizer: Tokenizer) -> np.ndarray:
    """Return the cells of these lines. The tokenizer works on all cores, while this thread unpacks the chunk before."""
    encode = tokenizer.backend.encode_batch_fast
    dtype = cell_type(tokenizer)
    cells = [np.zeros(0, dtype)]
    line_break = line_break_for(tokenizer)

    def encoded(chunk: list[Line]) -> tuple[list[Line], list[Encoding]]:
        texts = [line_break + line.text if line.follows_break else line.text for line in chunk]
        return chunk, encode(texts, add_special_tokens=False)

    for chunk, encodings in prefetch(map(encoded, chunks)):
        ids = array.array("I")
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        tokens = np.asarray(ids).astype(dtype)
        lengths = np.fromiter(map(len, encodings), np.int64)
        cells.append(to_cells(tokens, lengths, np.array([line.starts_document for line in chunk])))
    return np.concatenate(cells)


def cell_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size < 2**15 else "<u4")


def to_cells(tokens: np.ndarray, line_lengths: np.ndarray, starts_document: np.ndarray) -> np.ndarray:
    cells = 2 * (tokens + 1)
    starts = offsets_of(line_lengths)[:-1]
    cells[starts[line_lengths > 0]] += 1
    return np.insert(cells, np.repeat(starts[starts_document], GAP), 0)


def token_ids(cells: np.ndarray) -> np.ndarray:
    return (cells >> 1) - 1


def line_break_for(tokenizer: Tokenizer) -> str:
    """Return what goes before each later line of a document, to keep its first word from the line above."""
    if isinstance(tokenizer.backend.decoder, decoders.ByteLevel):
        return "\n"

    def ids(text: str) -> list[int]:
        return tokenizer.backend.encode(text, add_special_tokens=False).ids

    # WordPiece and most SentencePiece vocabularies start a word at the start of every text.
    if ids("a") + ids("a") == ids("a a"):
        return ""
    return "\n" if tokenizer.decode(ids("a\na")) == "a\na" else " "


def ran_lines_together(tokenizer: Tokenizer) -> bool:
    """Say whether the tokenizer, as RoBERTa's, got no line breaks in a corpus of version 1."""
    is_like_roberta = tokenizer.encode("").tokens[:1] == ["<s>"]
    got_breaks = isinstance(tokenizer.backend.decoder, decoders.ByteLevel) and not is_like_roberta
    return bool(line_break_for(tokenizer)) and not got_breaks


def _wrap(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _LONGEST_LINE:
        space = text.rfind(" ", start + 1, start + _LONGEST_LINE)
        stop = space if space > 0 else start + _LONGEST_LINE
        yield text[start:stop]
        start = stop
    yield text[start:]


def _text_lines(source: Source, pattern: re.Pattern[str] | None) -> Iterator[tuple[bool, str]]:
    for line in source.lines():
        text = line.removesuffix("\n")
        if pattern:
            yield bool(pattern.search(text)), text
        else:
            yield not text or text.isspace(), text


def _record_lines(source: Source, data: DataConfig) -> Iterator[tuple[bool, str]]:
    for record in records_in(source, data, labelled=False):
        whole = record.text if isinstance(record.text, str) else "\n".join(record.text)
        yield from ((index == 0, text) for index, text in enumerate(whole.split("\n")))
