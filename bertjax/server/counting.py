"""A request's tokens, counted a piece at a time, so that one over the limit is refused before it takes memory."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from bertjax.core.tokenizer import Tokenizer
from bertjax.server.limits import Limits

_PIECE = 8192  # characters
_MARGIN = 1.1  # a piece's edge may add tokens, so a request that is near the limit is left to the exact count


class Input(NamedTuple):
    """The texts that will become one sequence, or its windows."""

    texts: Sequence[str]
    cut_at: int | None
    """The most tokens that are kept of it, or None if it is read whole."""
    copies: int = 1


def check_size(inputs: Sequence[Input], tokenizer: Tokenizer, limits: Limits) -> None:
    """Refuse the inputs if they surely have too many tokens."""
    most = int(_MARGIN * limits.max_request_tokens)

    @functools.cache  # a query or a context stands in many inputs
    def bytes_in(text: str) -> int:
        return len(text.encode())

    @functools.cache
    def tokens_in(text: str, enough: int) -> int:
        count = 0
        for start in range(0, len(text), _PIECE):
            [piece] = tokenizer.backend.encode_batch_fast([text[start : start + _PIECE]], add_special_tokens=False)
            count += len(piece)
            if count >= enough:
                break
        return count

    def kept(sequence: Input, count: int) -> int:
        return sequence.copies * min(count, sequence.cut_at or count)

    at_most = sum(kept(sequence, sum(map(bytes_in, sequence.texts))) for sequence in inputs)
    if at_most <= most:  # a token is at least a byte
        return
    total = 0
    for sequence in inputs:
        enough = sequence.cut_at or most + 1
        total += kept(sequence, sum(tokens_in(text, enough) for text in sequence.texts))
        if total > most:
            limits.check_tokens(total, is_whole_count=False)
