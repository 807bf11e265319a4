"""What the config keys given to `load` and `evaluate` do to a model that exists already."""

import copy

from bertjax.base.errors import BertjaxError
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats.importing import Overrides
from bertjax.formats.tokenizer_files import adjust
from bertjax.tasks.base import Task
from bertjax.tasks.config import EmbedConfig
from bertjax.tasks.embed import Embed
from bertjax.tasks.stored import keys_of

POOLING_KEYS = tuple(f"embed.{key}" for key in vars(EmbedConfig()) if not hasattr(Embed, key))


def describe_task(task: Task | None) -> str:
    """Describe a model by its task, for a message."""
    return f"a model for {task.name}" if task else "a model with no task"


def report_unused_in_evaluation(config: RunConfig, task: Task | None) -> None:
    """Report the given keys that evaluation does not read, and refuse those that only `load` can honour."""
    changes = sorted(key for key in config.given if key.startswith("architecture."))
    if changes:
        raise BertjaxError(f"{changes[0]} changes the model itself, so give it to bertjax.load")
    used = {"tokenizer", "compute", *POOLING_KEYS, *keys_of(task)}
    used |= {f"data.{key}" for key in vars(config.data)}
    if task is None or not task.needs_support_set:
        used.remove("data.train")
    if task and not task.searches_corpus:
        used -= {"data.corpus", "data.queries"}
    config.report_unused(used, f"evaluating {describe_task(task)}")


def tokenizer_for(config: RunConfig, tokenizer: Tokenizer | None, architecture: ModelConfig) -> Tokenizer | None:
    """Return the model's tokenizer as the `[tokenizer]` keys change it, or the one that they name in its place."""
    if config.tokenizer.add_tokens:
        raise BertjaxError("tokenizer.add_tokens changes the weights too, so give it to bertjax.load")
    if config.tokenizer.source is None:
        if tokenizer and config.given_in("tokenizer"):
            return adjust(copy.deepcopy(tokenizer), config.tokenizer)
        return tokenizer
    other = Overrides(config.architecture, config.tokenizer).find_tokenizer(None)
    if other and other.vocab_size > architecture.vocab_size:
        sizes = f"{other.vocab_size} tokens, but the model embeds only {architecture.vocab_size}"
        raise BertjaxError(f"{config.tokenizer.source}: the tokenizer has {sizes}")
    return other
