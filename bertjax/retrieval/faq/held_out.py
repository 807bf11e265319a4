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
"""An outcome has, for each method, the score of a held-out example's best label, and whether that is its own."""


class HeldOut(NamedTuple):
    """A model's record of its tuning."""

    tuned_on: np.ndarray
    """It holds the digest of each text that the model has seen."""
    outcomes: np.ndarray

    @classmethod
    def decode(cls, tuned_on: str, outcomes: str) -> Self:
        """Read the record from its two stored fields."""
        try:
            return cls(_from_base64(tuned_on, _DIGEST), _from_base64(outcomes, OUTCOME))
        except ValueError:
            raise BertjaxError("the model's record of its tuning is damaged; copy or tune the model again") from None

    def encode(self) -> tuple[str, str]:
        """Return the record's two stored fields."""
        return _to_base64(self.tuned_on), _to_base64(self.outcomes)

    def has_seen(self, texts: Iterable[str]) -> np.ndarray:
        """Say for each text whether the model was tuned on it."""
        return np.isin(digests(texts), self.tuned_on)

    def outcomes_of(self, texts: Iterable[str]) -> np.ndarray:
        """Return the outcomes of those texts that a rehearsal held out."""
        return self.outcomes[np.isin(self.outcomes["text"], digests(texts))]


def digests(texts: Iterable[str]) -> np.ndarray:
    """Return a digest of each text. Texts that differ only in case or spacing have the same one."""
    normalized = (" ".join(text.casefold().split()) for text in texts)
    return np.array([zlib.crc32(text.encode()) for text in normalized], _DIGEST)


def _from_base64(text: str, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)


def _to_base64(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
