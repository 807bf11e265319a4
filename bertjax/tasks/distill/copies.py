"""Perturbed copies of texts, which show a student where its teacher's boundaries lie."""

from collections.abc import Sequence

import numpy as np

from bertjax.core.task import Record
from bertjax.core.tokenizer import Text

_DROPPED = _REPLACED = 0.12


def perturbed(records: Sequence[Record], copies: int, seed: int) -> list[Record]:
    """Copies with some words dropped, and some replaced by others from the data."""
    if not copies:
        return []
    rng = np.random.default_rng([seed, copies])
    pool = [word for record in records for side in _sides(record.text) for word in _words(side)]

    def change(text: str) -> str:
        words = _words(text)
        draws, picks = rng.random(len(words)), rng.integers(max(len(pool), 1), size=len(words))
        chances = zip(words, draws.tolist(), picks.tolist(), strict=True)
        kept = [pool[pick] if draw < _REPLACED else word for word, draw, pick in chances if draw < 1 - _DROPPED]
        return (" " if " " in text else "").join(kept)

    def copy(text: Text) -> Text:
        return change(text) if isinstance(text, str) else (change(text[0]), change(text[1]))

    return [record._replace(text=copy(record.text)) for _ in range(copies) for record in records]


def _sides(text: Text) -> Sequence[str]:
    return [text] if isinstance(text, str) else text


def _words(text: str) -> list[str]:
    """Characters stand in for words in scripts without spaces."""
    return text.split() if " " in text or text.isascii() else list(text)
