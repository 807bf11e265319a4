"""The keys of the fine-tuning tasks that have any. They lie apart from the tasks, so that a typo waits for no JAX."""

from dataclasses import dataclass, replace
from typing import Literal

from bertjax.base.settings import Count, Natural, Positive, Share
from bertjax.core.model_config import Pooling


@dataclass(frozen=True)
class MultilabelConfig:
    threshold: Share = 0.5


@dataclass(frozen=True)
class TagConfig:
    overlap: Natural | None = None


@dataclass(frozen=True)
class SpanConfig:
    overlap: Natural | None = None
    max_answer: Count = 30
    no_answer: bool | None = None
    no_answer_margin: float = 0.0


@dataclass(frozen=True)
class EmbedConfig:
    pooling: Literal["mean", "cls", "max"] | None = None
    normalize: bool | None = None
    temperature: Positive = 0.05

    def apply(self, pooling: Pooling) -> Pooling:
        normalize = pooling.normalize if self.normalize is None else self.normalize
        return replace(pooling, mode=self.pooling or pooling.mode, normalize=normalize)
