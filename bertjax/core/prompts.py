"""The texts that an embedder puts before its inputs, chosen as sentence-transformers chooses them."""

import re

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.core.model_config import Pooling
from bertjax.core.tokenizer import Text

ROLES = "query", "document"
"""Names that every model knows. One that has no such prompt puts nothing there."""


def text_of(pooling: Pooling, prompt: str | None = None) -> str:
    """What a name stands for, or else the text itself. None is the model's default."""
    asked, named = pooling.prompt if prompt is None else prompt, dict(pooling.prompts)
    if not isinstance(asked, str) or re.search("[\ud800-\udfff]", named.get(asked, asked)):
        raise BertjaxError(f"prompt must be a prompt's name or text, not {asked!r:.60}")
    if asked in named:
        return named[asked]
    has = f"; it has {some(named, 8)}" if named else ""
    if asked in ROLES:
        notice_once(f"the model has no {asked} prompt, so none is used{has}")
        return ""
    if re.fullmatch(r"[\w-]+", asked, re.ASCII):
        notice_once(f"{asked!r} is joined to each text as it is, since the model has no prompt of that name{has}")
    return asked


def for_pairs(pooling: Pooling) -> tuple[str, ...]:
    """For an anchor, and for the texts that it is compared with. A model with neither gives both its default."""
    named = dict(pooling.prompts)
    return tuple(named.get(role, "") for role in ROLES) if named.keys() & set(ROLES) else (text_of(pooling),) * 2


def for_classifier(pooling: Pooling) -> str:
    """A cross-encoder's default prompt. A classifier that was trained on top of an embedder has none."""
    return text_of(pooling) if pooling.is_cross_encoder else ""


def prompted(text: Text, prompt: str) -> Text:
    return prompt + text if isinstance(text, str) else (prompt + text[0], text[1])
