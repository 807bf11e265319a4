"""Learning from a teacher's logits as well as from the labels."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.run_config import DistillConfig
from bertjax.core.schema import Head, Params
from bertjax.core.task import Record
from bertjax.core.tokenizer import Text
from bertjax.data.sequences import Sequences

_DROPPED = _REPLACED = 0.12

# By task: how far the student's logits are from the teacher's.
DISTANCES: dict[str, Callable[[Array, Array], Array]] = {
    "classify": lambda own, taught: optax.kl_divergence(jax.nn.log_softmax(own), jax.nn.softmax(taught)),
    "multilabel": lambda own, taught: optax.sigmoid_binary_cross_entropy(own, jax.nn.sigmoid(taught)).mean(-1),
    "regress": lambda own, taught: ((own - taught) ** 2).mean(-1),
}


@dataclass(frozen=True)
class Distilled:
    """What the trainer takes in place of `task`. Evaluation and the saved model know only the task."""

    task: Any
    settings: DistillConfig

    @property
    def heads(self) -> tuple[Head, ...]:
        return self.task.heads

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        heat, share = self.settings.temperature, self.settings.weight
        # The square keeps the gradient's size the same at any temperature (Hinton et al. 2015).
        taught = DISTANCES[self.task.name](outputs.logits / heat, batch.targets["teacher"] / heat) * heat**2
        return {"label": (1 - share) * self.task.losses(outputs, batch, heads)["label"], "teacher": share * taught}


@dataclass(frozen=True, eq=False)
class Lessons(Sequences):
    def fingerprint(self) -> str:
        """Without the teacher's logits, whose last digits depend on the devices."""
        return Sequences.fingerprint(dataclasses.replace(self, targets={"label": self.targets["label"]}))


def perturbed(records: Sequence[Record], copies: int, seed: int) -> list[Record]:
    """Copies with some words dropped, and some replaced by others from the data."""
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
