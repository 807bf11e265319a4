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
    return f"a model for {task.name}" if task else "a model with no task"


def report_unused_in_evaluation(run: RunConfig, task: Task | None) -> None:
    if changes := sorted(key for key in run.given if key.startswith("architecture.")):
        raise BertjaxError(f"{changes[0]} changes the model itself, so give it to bertjax.load")
    used = {"data.eval", "tokenizer", "compute", *POOLING_KEYS, *keys_of(task)}
    used |= {f"data.{key}" for key in vars(run.data) if key != "train" or (task and task.name == "faq")}
    used -= {"data.corpus", "data.queries"} if task and task.name != "embed" else set()
    run.report_unused(used, f"evaluating {describe_task(task)}")


def tokenizer_for(run: RunConfig, own: Tokenizer | None, config: ModelConfig) -> Tokenizer | None:
    if run.tokenizer.add_tokens:
        raise BertjaxError("tokenizer.add_tokens changes the weights too, so give it to bertjax.load")
    if run.tokenizer.source is None:
        if not (own and run.given_in("tokenizer")):
            return own
        return adjust(copy.deepcopy(own), run.tokenizer)
    tokenizer = Overrides(run.architecture, run.tokenizer).find_tokenizer(None)
    if tokenizer and tokenizer.vocab_size > config.vocab_size:
        sizes = f"{tokenizer.vocab_size} tokens, but the model embeds only {config.vocab_size}"
        raise BertjaxError(f"{run.tokenizer.source}: the tokenizer has {sizes}")
    return tokenizer
