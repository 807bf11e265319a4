"""What a tuned model keeps of its tuning: which texts it has seen, and how some of them fared while they were unseen.

Tuning draws each label's examples together, so their own scores say nothing of a new question's. A rehearsal repeats
the tuning without some of them, and scores those. docs/formats.md specifies the stored form.
"""

import base64
import zlib
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.retrieval.faq.ranking import METHODS

_DIGEST = np.dtype("<u4")
OUTCOME = np.dtype([("text", _DIGEST), ("score", "<f4", len(METHODS)), ("is_right", "?", len(METHODS))])
"""One held-out example: for each method, its best label's score and whether that is its own"""


class HeldOut(NamedTuple):
    tuned_on: np.ndarray
    """The digest of each text"""
    outcomes: np.ndarray

    @classmethod
    def decode(cls, tuned_on: str, outcomes: str) -> Self:
        try:
            digests = np.frombuffer(base64.b64decode(tuned_on, validate=True), _DIGEST)
            return cls(digests, np.frombuffer(base64.b64decode(outcomes, validate=True), OUTCOME))
        except ValueError:
            raise BertjaxError("the model's record of its tuning is damaged; copy or tune the model again") from None

    def encode(self) -> tuple[str, str]:
        tuned_on, outcomes = (base64.b64encode(array.tobytes()).decode() for array in self)
        return tuned_on, outcomes

    def has_seen(self, texts: Iterable[str]) -> np.ndarray:
        return np.isin(digests(texts), self.tuned_on)

    def outcomes_of(self, texts: Iterable[str]) -> np.ndarray:
        return self.outcomes[np.isin(self.outcomes["text"], digests(texts))]


def digests(texts: Iterable[str]) -> np.ndarray:
    """Texts that differ only in case or spacing have the same one."""
    return np.array([zlib.crc32(" ".join(text.casefold().split()).encode()) for text in texts], _DIGEST)
