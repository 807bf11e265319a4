"""The `[faq]` keys."""

from dataclasses import dataclass
from typing import Literal

from bertjax.base.settings import Count, Positive
from bertjax.formats.modelscope import RequestConfig


@dataclass(frozen=True)
class FaqConfig(RequestConfig):
    network: Literal["cosine", "relation", "mgimn"] | None = None
    """[What compares](faq.md#tuning) a question with the examples. Unset: the model's, or `cosine`."""
    attention_pooling: bool | None = None
    """Pool tokens with a trained head, in place of the model's pooling. Unset: the model's, or `false`."""
    loss: Literal["contrastive", "episodes"] | None = None
    """[What tuning minimises](faq.md#tuning). Unset: `contrastive` for `cosine`, else `episodes`."""
    ways: Count | None = None
    """Labels a step, and at most those of the data. Unset: as many as fit in `train.batch_size`."""
    shots: Count = 2
    """Support examples of each label in a step."""
    queries: Count = 1
    """Queries of each label in a step. The contrastive loss treats them and the shots alike."""
    temperature: Positive = 0.1
    """The losses of the `cosine` network divide cosines by this."""
    label_names: bool = False
    """Also train on each label's name, as one more example. Names such as `7` or `LABEL_7` are left out."""
