"""Next-sentence pairs: split a piece of a document in two, and half the time swap in another document's text."""

from typing import NamedTuple

import numpy as np

from bertjax.core.errors import BertjaxError
from bertjax.core.model_config import ModelConfig
from bertjax.core.notices import notice
from bertjax.data import chance
from bertjax.data.corpus import Corpus

# Draws for a stand-in. The one that comes nearest the wanted length wins, so that rows stay full and length is no cue.
_CANDIDATES = 16


class Span(NamedTuple):
    start: np.ndarray
    length: np.ndarray


def check_corpus(corpus: Corpus, config: ModelConfig) -> None:
    if config.type_vocab_size < 2:
        raise BertjaxError("pretrain.next_sentence needs a model with two token types")
    if len(corpus.documents) == 2:
        raise BertjaxError(
            "pretrain.next_sentence needs at least two documents, and the text is one; "
            "put a blank line between documents, or set pretrain.document_start"
        )
    if len(corpus.documents) == len(corpus.lines):
        notice(
            "every line is a document of its own, so next-sentence pairs are halves of one line; "
            "if blank lines do not end documents here, set pretrain.document_start"
        )


def make_pairs(corpus: Corpus, document: np.ndarray, piece: Span, keys: np.ndarray) -> tuple[Span, Span, np.ndarray]:
    """Each piece's first and second text, and whether the second is random. A one-token piece has no second."""
    end = piece.start + piece.length
    first_break = np.searchsorted(corpus.lines, piece.start, "right")
    breaks = np.searchsorted(corpus.lines, end) - first_break
    at_line = corpus.lines[first_break + chance.below(breaks, keys, 0)]
    split = np.where(breaks > 0, at_line, piece.start + 1 + chance.below(piece.length - 1, keys, 0))
    true = Span(split, end - split)
    other = _stand_in(corpus, document, true.length, breaks > 0, chance.derive(keys, 1))
    is_random = (chance.uniform(keys, 2) < 0.5) & (true.length > 0)
    return Span(piece.start, split - piece.start), Span(*np.where(is_random, other, true)), is_random


def _stand_in(corpus: Corpus, document: np.ndarray, wanted: np.ndarray, at_line: np.ndarray, keys: np.ndarray) -> Span:
    """Text from another document. It starts at a line just where the true continuation does, so that is no cue."""
    own_start, own_size = corpus.documents[document, None], np.diff(corpus.documents[[document, document + 1]].T)
    starts = chance.below(len(corpus.tokens) - own_size, keys[:, None], np.arange(_CANDIDATES))
    starts += np.where(starts >= own_start, own_size, 0)
    starts = np.where(at_line[:, None], corpus.lines[np.searchsorted(corpus.lines, starts, "right") - 1], starts)
    lengths = np.minimum(corpus.documents[np.searchsorted(corpus.documents, starts, "right")] - starts, wanted[:, None])
    best = np.arange(len(keys)), lengths.argmax(1)
    return Span(starts[best], lengths[best])
