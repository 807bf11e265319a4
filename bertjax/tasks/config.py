"""The keys of the fine-tuning tasks that have any. They lie apart from the tasks, so that a typo waits for no JAX."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from bertjax.base.errors import BertjaxError
from bertjax.base.settings import Count, Natural, Positive, Share
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import Pooling
from bertjax.core.prompts import text_of
from bertjax.core.schema import heads_in


@dataclass(frozen=True)
class ClassifyConfig:
    _: KW_ONLY
    windows: bool = False
    """Train on every window of [a long text](tasks.md#long-texts), and not only on its start."""


@dataclass(frozen=True)
class MultilabelConfig:
    threshold: Share = 0.5
    """The least probability of a predicted label."""
    _: KW_ONLY
    thresholds: tuple[Share, ...] = ()
    """One threshold for each label, in place of `multilabel.threshold`."""
    tune_thresholds: bool = False
    """[Choose the thresholds](tasks.md#thresholds) on the held-out examples, after training."""
    windows: bool = False
    """Train on every window of a long text, and not only on its start."""


@dataclass(frozen=True)
class TagConfig:
    overlap: Natural | None = None
    """Tokens that neighbouring windows of a long text share. Unset: 128, or half a window if less."""


@dataclass(frozen=True)
class SpanConfig:
    overlap: Natural | None = None
    """Tokens that neighbouring windows of a long context share. Unset: 128, or half a window if less."""
    max_answer: Count = 30
    """The most tokens in an answer."""
    no_answer: bool | None = None
    """Whether the answer may be empty. Unset: `true` if the data has unanswerable questions."""
    no_answer_margin: float = 0.0
    """By how much the empty answer's logits must beat the best span's."""


@dataclass(frozen=True)
class EmbedConfig:
    pooling: Literal["mean", "cls", "max"] | None = None
    """How token vectors become one vector. Unset: the model's, or `mean`."""
    normalize: bool | None = None
    """Scale each vector to length 1. Unset: the model's, or `false`."""
    temperature: Positive = 0.05
    """The contrastive loss divides cosines by this."""
    matryoshka: tuple[Count, ...] = ()
    """The [widths to train](tasks.md#widths-and-directions), such as `[384, 128, 64]`."""
    symmetric: bool = False
    """Each positive must also find its anchor."""
    dimensions: Count | None = None
    """Keep each vector's first so many numbers, after normalising. Unset: the model's, or all."""
    prompt: str | None = None
    """The default [prompt](tasks.md#prompts): a name or a text. Unset: the model's, or none."""
    query_prompt: str | None = None
    """The prompt called `query`, which anchors get. Unset: the model's, or none."""
    document_prompt: str | None = None
    """The prompt called `document`, which positives and negatives get. Unset: the model's, or none."""

    def apply(self, pooling: Pooling) -> Pooling:
        given = {
            "mode": self.pooling,
            "normalize": self.normalize,
            "truncate_dim": self.dimensions,
            "prompt": self.prompt,
        }
        named = {"query": self.query_prompt, "document": self.document_prompt}
        prompts = dict(pooling.prompts) | {
            name: text_of(pooling, one) for name, one in named.items() if one is not None
        }
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        return replace(pooling, **changes, prompts=tuple(prompts.items()))

    def pooling_for(self, checkpoint: Checkpoint) -> Pooling:
        width = dict(heads_in(checkpoint.params)).get("projection", checkpoint.config.hidden_size)
        if (self.dimensions or 0) > width:
            raise BertjaxError(f"embed.dimensions is {self.dimensions}, but the model's vectors have only {width}")
        pooling = self.apply(checkpoint.pooling)
        if (widest := max(self.matryoshka, default=0)) > (width := min(pooling.truncate_dim or width, width)):
            raise BertjaxError(f"embed.matryoshka has the width {widest}, but the model's vectors have only {width}")
        return pooling
