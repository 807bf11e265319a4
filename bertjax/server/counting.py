"""A request's tokens, counted a piece at a time, so that one over the limit is refused before it takes memory."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from bertjax.core.tokenizer import Tokenizer
from bertjax.server.limits import Limits

_PIECE = 8192  # characters
_MARGIN = 1.1  # a piece's edge may add tokens, so a request that is near the limit is left to the exact count


class Input(NamedTuple):
    """What will become a sequence, or its windows."""

    texts: Sequence[str]
    cut_at: int | None
    """The most tokens that are kept of it, or None if it is read whole"""
    copies: int = 1


def check_size(inputs: Sequence[Input], tokenizer: Tokenizer, limits: Limits) -> None:
    """Refuses only what is surely too large."""
    most = int(_MARGIN * limits.max_request_tokens)

    @functools.cache  # a query or a context stands in many inputs
    def bytes_in(text: str) -> int:
        return len(text.encode())

    @functools.cache
    def tokens_in(text: str, enough: int) -> int:
        count = 0
        for start in range(0, len(text), _PIECE):
            [piece] = tokenizer.backend.encode_batch_fast([text[start : start + _PIECE]], add_special_tokens=False)
            if (count := count + len(piece)) >= enough:
                break
        return count

    def kept(one: Input, count: int) -> int:
        return one.copies * min(count, one.cut_at or count)

    if sum(kept(one, sum(map(bytes_in, one.texts))) for one in inputs) <= most:  # a token is at least a byte
        return
    total = 0
    for one in inputs:
        total += kept(one, sum(tokens_in(text, one.cut_at or most + 1) for text in one.texts))
        if total > most:
            limits.check_tokens(total, is_whole_count=False)
