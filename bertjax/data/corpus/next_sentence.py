"""Next-sentence pairs: split a piece of a document in two, and half the time swap in another document's text."""

from typing import NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.model_config import ModelConfig
from bertjax.data.corpus import prng
from bertjax.data.corpus.cells import Counts
from bertjax.data.corpus.ring import Excerpt

# A row draws its random texts from one stretch elsewhere in the corpus, this many rows wide. Of the draws, the one
# that comes nearest the wanted length wins, so that rows stay full and length is no cue.
ROWS_ELSEWHERE = 4
_CANDIDATES = 16


class Ranges(NamedTuple):
    """Ranges of an excerpt's cells, counted through all its rows."""

    start: np.ndarray
    length: np.ndarray


def check_corpus(counts: Counts, config: ModelConfig) -> None:
    if config.type_vocab_size < 2:
        raise BertjaxError("pretrain.next_sentence needs a model with two token types")
    if counts.documents == 1:
        raise BertjaxError(
            "pretrain.next_sentence needs at least two documents, and the text is one; "
            "put a blank line between documents, or set pretrain.document_start"
        )
    if counts.documents >= counts.lines:
        notice(
            "every line is a document of its own, so next-sentence pairs are halves of one line; "
            "if blank lines do not end documents here, set pretrain.document_start"
        )


def make_pairs(
    here: Excerpt, elsewhere: Excerpt, piece: Ranges, keys: np.ndarray, has_breaks: bool
) -> tuple[Ranges, Ranges, np.ndarray]:
    """Return each piece's first and second text, and whether the second is random. A one-token piece has no second.

    A random text's start is counted on from the end of `here`. `has_breaks` says that a document's later lines
    begin with a line break.
    """
    end = piece.start + piece.length
    split, at_line = _draw_start(here, piece.start + 1, end, True, keys, 0)
    true = Ranges(split, end - split)
    row = piece.start // here.cells.shape[1]
    document = here.documents.take(piece.start)
    other = _random_text(elsewhere, row, document, true.length, at_line, prng.derive(keys, 1), has_breaks)
    is_random = (prng.uniform(keys, 2) < 0.5) & (other.length > 0)
    second = np.where(is_random, other._replace(start=other.start + here.cells.size), true)
    return Ranges(piece.start, split - piece.start), Ranges(*second), is_random


def _draw_start(
    text: Excerpt,
    low: np.ndarray,
    high: np.ndarray,
    wants_line: np.ndarray | bool,
    keys: np.ndarray,
    draws: np.ndarray | int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a cell from `low` to before `high`, and whether it was drawn among the starts of lines."""
    lines = np.append(np.flatnonzero((text.cells & 1).astype(bool)), text.cells.size)
    first = np.searchsorted(lines, low)
    count = np.searchsorted(lines, high) - first
    at_line = wants_line & (count > 0)
    anywhere = low + prng.below(high - low, keys, draws)
    return np.where(at_line, lines[first + prng.below(count, keys, draws)], anywhere), at_line


def _random_text(
    text: Excerpt,
    row: np.ndarray,
    document: np.ndarray,
    wanted: np.ndarray,
    at_line: np.ndarray,
    keys: np.ndarray,
    has_breaks: bool,
) -> Ranges:
    """Draw text from another document, if any. It starts a line just where the true one does, so that is no cue."""
    width = text.cells.shape[1]
    low = row[:, None] * width
    starts, _ = _draw_start(text, low, low + width, at_line[:, None], keys[:, None], np.arange(_CANDIDATES))
    gaps = np.append(np.flatnonzero(text.cells == 0), text.cells.size)
    room = np.minimum(gaps[np.searchsorted(gaps, starts)], low + width) - starts
    lengths = np.where(text.documents.take(starts) == document[:, None], 0, np.minimum(room, wanted[:, None]))
    if has_breaks:  # which a document's first line lacks
        at_break = (text.cells.take(starts) & 1 == 1) & (text.cells.take(starts - 1) > 0)
        lengths[at_break != at_line[:, None]] = 0
    best = np.arange(len(keys)), lengths.argmax(1)
    return Ranges(starts[best], lengths[best])
