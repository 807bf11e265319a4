"""The texts that an embedder puts before its inputs, chosen as sentence-transformers chooses them."""

import re

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.core.model_config import Pooling
from bertjax.core.tokenizer import Text

ROLES = "query", "document"
"""Names that every model knows. One that has no such prompt puts nothing there."""


def text_of(pooling: Pooling, prompt: str | None = None) -> str:
    """Return the text that a prompt's name stands for, or else `prompt` itself. None is the model's default."""
    if prompt is None:
        prompt = pooling.prompt
    named = dict(pooling.prompts)
    if not isinstance(prompt, str) or re.search("[\ud800-\udfff]", named.get(prompt, prompt)):
        raise BertjaxError(f"prompt must be a prompt's name or text, not {prompt!r:.60}")
    if prompt in named:
        return named[prompt]
    hint = f"; it has {some(named, 8)}" if named else ""
    if prompt in ROLES:
        notice_once(f"the model has no {prompt} prompt, so none is used{hint}")
        return ""
    if re.fullmatch(r"[\w-]+", prompt, re.ASCII):
        notice_once(f"{prompt!r} is joined to each text as it is, since the model has no prompt of that name{hint}")
    return prompt


def for_pairs(pooling: Pooling) -> tuple[str, ...]:
    """Return the prompts of an anchor and of the texts that it is compared with.

    A model with neither a query nor a document prompt gives both its default.
    """
    named = dict(pooling.prompts)
    if named.keys() & set(ROLES):
        return tuple(named.get(role, "") for role in ROLES)
    default = text_of(pooling)
    return default, default


def for_classifier(pooling: Pooling) -> str:
    """Return a cross-encoder's default prompt. A classifier that was trained on top of an embedder has none."""
    if not pooling.is_cross_encoder:
        return ""
    return text_of(pooling)


def prompted(text: Text, prompt: str) -> Text:
    """Put the prompt before a text, or before the first text of a pair."""
    if isinstance(text, str):
        return prompt + text
    return prompt + text[0], text[1]
