"""Raw text as documents of token ids."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.errors import BertjaxError
from bertjax.core.tokenizer import Tokenizer
from bertjax.data.ragged import offsets_of
from bertjax.data.records import is_plain_text, records_in
from bertjax.data.sources import Source, find_sources

_ENCODE_AT_ONCE = 4096


class Line(NamedTuple):
    document: int
    text: str


class Corpus(NamedTuple):
    tokens: np.ndarray
    """Every document, end to end, with no special tokens"""
    documents: np.ndarray
    """Where each document starts in `tokens`, and then the end"""
    lines: np.ndarray
    """The same for lines, which are the best places to split a next-sentence pair"""


def read_lines(files: Inputs, data: DataConfig, document_start: str | None) -> Iterator[Line]:
    """In plain text a blank line ends a document, unless `document_start` is given. In a table each record is one."""
    try:
        pattern = None if document_start is None else re.compile(document_start)
    except re.error as error:
        raise BertjaxError(f"pretrain.document_start is not a regular expression: {error}") from None
    document = 0
    for source in find_sources(files):
        document += 1
        for begins, text in (
            _text_lines(source, pattern) if is_plain_text(source, data) else _record_lines(source, data)
        ):
            document += begins
            if text.strip():
                yield Line(document, text)


def tokenize(lines: Iterable[Line], tokenizer: Tokenizer) -> Corpus:
    tokens, lengths, owners = [np.zeros(0, np.int32)], [], []
    remaining = iter(lines)
    while chunk := list(itertools.islice(remaining, _ENCODE_AT_ONCE)):
        encodings = tokenizer.backend.encode_batch_fast([line.text for line in chunk], add_special_tokens=False)
        tokens.append(np.fromiter(itertools.chain.from_iterable(one.ids for one in encodings), np.int32))
        lengths += [len(one) for one in encodings if len(one)]
        owners += [line.document for line, one in zip(chunk, encodings, strict=True) if len(one)]
    starts = offsets_of(np.array(lengths, np.int64))
    return Corpus(np.concatenate(tokens), starts[np.flatnonzero(np.diff([-1, *owners, -2]))], starts)


def _text_lines(source: Source, pattern: re.Pattern[str] | None) -> Iterator[tuple[bool, str]]:
    for line in source.lines():
        text = line.removesuffix("\n")
        yield bool(pattern.search(text)) if pattern else not text.strip(), text


def _record_lines(source: Source, data: DataConfig) -> Iterator[tuple[bool, str]]:
    for record in records_in(source, data, labelled=False):
        whole = record.text if isinstance(record.text, str) else "\n".join(record.text)
        yield from ((index == 0, text) for index, text in enumerate(whole.split("\n")))
