"""The checkpoint that a run starts from."""

import dataclasses
import re
from collections.abc import Sequence

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, status
from bertjax.core import unrun
from bertjax.core.checkpoint import Checkpoint, length_limit
from bertjax.core.model_config import Pooling
from bertjax.core.registry import find_task
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import heads_in
from bertjax.core.task import Featurizer
from bertjax.data.vocabulary import NewVocabulary
from bertjax.formats.detect import read_checkpoint
from bertjax.tasks.base import Task
from bertjax.tasks.rerank import Rerank, as_one_logit
from bertjax.tasks.stored import ON_A_CLASSIFIER, restore_data_keys


def read_start(model: str, run: RunConfig) -> Checkpoint:
    start = read_checkpoint(model, run.architecture, run.tokenizer)
    if start.unrun:
        notice(f"training starts without what bertjax does not run: {unrun.describe(start.unrun)}")
    start = dataclasses.replace(start, unrun=(), pooling=_pooling_to_train(start.pooling, str(run.task)))
    if find_task(str(run.task)) is Rerank and dict(heads_in(start.params)).get("classifier") == 2:
        head = {name: as_one_logit(x) for name, x in start.tensors.items() if name.startswith("heads/classifier/")}
        start = start.with_tensors(start.tensors | head, task={"name": "rerank"})
    start = _with_layers(start, run.train.keep_layers) if run.train.keep_layers else start
    return dataclasses.replace(start, pooling=run.embed.pooling_for(start))


def featurizer_for(start: Checkpoint, run: RunConfig) -> Featurizer:
    assert start.tokenizer is not None
    config = start.config if run.train.dropout is None else start.config.with_dropout(run.train.dropout)
    rows = restore_data_keys(start).get("max_length") if run.task == "pretrain" else None
    limit = length_limit(config, rows or start.max_length, run.data.max_length)
    return Featurizer(start.tokenizer, config, limit, run.data.pack, start.pooling)


def with_new_vocabulary(start: Checkpoint, task: Task, run: RunConfig) -> Checkpoint:
    new = NewVocabulary.of(str(run.model), start.config.vocab_size, run.tokenizer)
    tokenizer = new.train(lambda: task.texts(run.data.train, run))
    status(f"trained a {new} vocabulary of {tokenizer.vocab_size:,} tokens")
    config = dataclasses.replace(start.config, vocab_size=tokenizer.vocab_size)
    return dataclasses.replace(start, config=config, tokenizer=tokenizer)


def _pooling_to_train(pooling: Pooling, task: str) -> Pooling:
    """Without what the checkpoint declares and this task's training would make untrue."""
    if pooling.is_cross_encoder and task not in ON_A_CLASSIFIER:
        pooling = dataclasses.replace(pooling, is_cross_encoder=False, prompts=(), prompt="")
    if pooling.similarity != "cosine" and task in ("embed", "faq"):
        notice(f"task={task} trains cosines, so the new model's similarity is cosine, and not {pooling.similarity}")
        pooling = dataclasses.replace(pooling, similarity="cosine")
    return pooling


def _with_layers(start: Checkpoint, kept: Sequence[int]) -> Checkpoint:
    config = start.config
    if not start.params or config.layer_groups:
        raise BertjaxError("train.keep_layers needs trained layers that share no weights; see architecture.num_layers")
    if max(kept) >= config.num_layers:
        raise BertjaxError(f"train.keep_layers has {max(kept)}, and the model's are 0 to {config.num_layers - 1}")
    for place, index in enumerate(kept):
        if any(kind(place) != kind(index) for kind in (config.window_of, config.has_attention_norm)):
            rule = f"start with 0, and keep global layers, here every {config.global_every}, in their places"
            raise BertjaxError(f"train.keep_layers puts layer {index} in the place of another kind; {rule}")
    encoder = start.params["encoder"]
    others = {name: part for name, part in encoder.items() if not re.fullmatch(r"layer_\d+", name)}
    layers = {f"layer_{place}": encoder[f"layer_{index}"] for place, index in enumerate(kept)}
    params = start.params | {"encoder": others | layers}
    return dataclasses.replace(
        start, params=params, config=dataclasses.replace(config, num_layers=len(kept)), adapter=None
    )
