"""The `[faq]` keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FaqConfig:
    pass
