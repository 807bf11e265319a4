"""Perturbed copies of texts, which show a student where its teacher's boundaries lie."""

from collections.abc import Sequence

import numpy as np

from bertjax.core.task import Record
from bertjax.core.tokenizer import Text
from bertjax.tasks.base import strings_in

_DROPPED = 0.12
_REPLACED = 0.12


def perturbed(records: Sequence[Record], copies: int, seed: int) -> list[Record]:
    """Return copies of the records with some words dropped, and some replaced by others from the data."""
    if not copies:
        return []
    rng = np.random.default_rng([seed, copies])
    pool = [word for record in records for side in strings_in(record.text) for word in _words(side)]

    def change(text: str) -> str:
        words = _words(text)
        draws = rng.random(len(words))
        picks = rng.integers(max(len(pool), 1), size=len(words))
        changed = []
        for word, draw, pick in zip(words, draws.tolist(), picks.tolist(), strict=True):
            if draw < _REPLACED:
                changed.append(pool[pick])
            elif draw < 1 - _DROPPED:
                changed.append(word)
        separator = " " if " " in text else ""
        return separator.join(changed)

    def copy(text: Text) -> Text:
        if isinstance(text, str):
            return change(text)
        return change(text[0]), change(text[1])

    return [record._replace(text=copy(record.text)) for _ in range(copies) for record in records]


def _words(text: str) -> list[str]:
    """Split a text into words. Characters stand in for them in scripts without spaces."""
    if " " in text or text.isascii():
        return text.split()
    return list(text)
