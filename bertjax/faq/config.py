"""The `[faq]` keys."""

from dataclasses import dataclass
from typing import Literal

from bertjax.base.settings import Count, Positive


@dataclass(frozen=True)
class RequestConfig:
    """How a request is read. The names are those of ModelScope's preprocessor."""

    query_set: str = "query_set"
    support_set: str = "support_set"
    query_label: str = "query_label"
    text_in_support_set: str = "text"
    label_in_support_set: str = "label"
    pad_support: bool = False


@dataclass(frozen=True)
class FaqConfig(RequestConfig):
    network: Literal["cosine", "relation", "mgimn"] | None = None
    attention_pooling: bool | None = None
    loss: Literal["contrastive", "episodes"] | None = None
    ways: Count | None = None
    shots: Count = 2
    queries: Count = 1
    temperature: Positive = 0.1
