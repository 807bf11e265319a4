"""The prompts that a model leaves out of its pooling. A graph takes only ids, so it knows them by their tokens."""

from typing import NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.core import prompts
from bertjax.core.checkpoint import Checkpoint


class Unpooled(NamedTuple):
    start: tuple[int, ...]
    """The ids that an input with this prompt begins with"""
    length: int
    """How many of its tokens are not pooled"""


def unpooled_prompts(checkpoint: Checkpoint) -> list[Unpooled]:
    """The shortest first, so that of two that fit an input, the later one is meant."""
    tokenizer = checkpoint.tokenizer
    if tokenizer is None:
        return []
    found = []
    for text in _texts(checkpoint):
        words = text.rstrip()  # a trailing space joins the text's first token
        start = tokenizer.encode(words).ids[: tokenizer.prompt_length(words)]
        found.append(Unpooled(tuple(start), tokenizer.prompt_length(text)))
    return sorted(found, key=lambda prompt: len(prompt.start))


def check_recognizable(checkpoint: Checkpoint) -> None:
    """Refuse a prompt whose last token depends on the text that follows it."""
    tokenizer = checkpoint.tokenizer
    if tokenizer is None:
        return
    for text in _texts(checkpoint):
        count = tokenizer.prompt_length(text.rstrip())
        alone, joined = (tokenizer.encode(one).ids[:count] for one in (text.rstrip(), f"{text}a"))
        if text[-1].isalnum() or alone != joined:
            problem = f"the prompt {text!r} is not pooled, and runs on into the text"
            raise BertjaxError(f"{problem}, so a graph cannot tell where it ends; export the model as hf")


def _texts(checkpoint: Checkpoint) -> list[str]:
    pooling = checkpoint.pooling
    if pooling.include_prompt:
        return []
    return sorted({text for text in (prompts.text_of(pooling), *dict(pooling.prompts).values()) if text.strip()})
