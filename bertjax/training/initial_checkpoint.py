"""The checkpoint that a run starts from, and its vocabulary."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, status
from bertjax.core import unrun
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.data_config import Inputs
from bertjax.core.run_config import RunConfig
from bertjax.data import vocabulary
from bertjax.data.corpus.prepare import corpus_with_vocabulary
from bertjax.data.vocabulary import NewVocabulary
from bertjax.formats.added_tokens import with_tokens
from bertjax.formats.detect import read_checkpoint
from bertjax.inference.model import Model
from bertjax.tasks.base import Task
from bertjax.tasks.config import pooling_for
from bertjax.training.teacher import Teacher


def read_initial_checkpoint(
    config: RunConfig, kind: type[Task], given: Model | None = None, resumed: Path | None = None
) -> Checkpoint:
    """Read `model`, unless the caller has `given` the model itself. `resumed` has an earlier attempt's checkpoints."""
    if config.model is None:
        raise BertjaxError("model is not set; give a Hub name, a folder, or a preset from 'tiny' to 'large'")
    architecture = config.architecture
    tokenizer = config.tokenizer
    if tokenizer.source is None and resumed and vocabulary.is_in(resumed):  # so it is not trained again
        tokenizer = dataclasses.replace(tokenizer, source=str(resumed))
        architecture = dataclasses.replace(architecture, vocab_size=None)  # type: ignore[call-arg]
    elif corpus := corpus_with_vocabulary(config):
        tokenizer = dataclasses.replace(tokenizer, source=str(corpus))

    checkpoint = read_checkpoint(given.checkpoint() if given else config.model, architecture, tokenizer)
    if checkpoint.unrun:
        notice(f"training starts without what bertjax does not run: {unrun.describe(checkpoint.unrun)}")
    checkpoint = kind.adapt_checkpoint(dataclasses.replace(checkpoint, unrun=()))
    if config.train.keep_layers:
        checkpoint = _with_layers(checkpoint, config.train.keep_layers)
    return dataclasses.replace(checkpoint, pooling=pooling_for(config, checkpoint))


def with_vocabulary(
    checkpoint: Checkpoint, task: Task, files: Inputs, teacher: Teacher | None, config: RunConfig
) -> Checkpoint:
    """Give fresh weights that have no tokenizer the teacher's, or else one that is trained on the files."""
    if checkpoint.tokenizer is not None:
        return checkpoint
    if teacher:
        return with_tokens(teacher.lend_tokenizer(checkpoint), config.tokenizer.add_tokens)
    new = NewVocabulary.of(str(config.model), checkpoint.config.vocab_size, config.tokenizer)
    tokenizer = new.train(lambda: task.texts(files, config))
    status(f"trained a {new} vocabulary of {tokenizer.vocab_size:,} tokens")
    architecture = dataclasses.replace(checkpoint.config, vocab_size=tokenizer.vocab_size)
    checkpoint = dataclasses.replace(checkpoint, config=architecture, tokenizer=tokenizer)
    return with_tokens(checkpoint, config.tokenizer.add_tokens)


def _with_layers(checkpoint: Checkpoint, kept: Sequence[int]) -> Checkpoint:
    """Keep only these of the encoder's layers, in this order."""
    config = checkpoint.config
    if not checkpoint.params or config.layer_groups:
        raise BertjaxError("train.keep_layers needs trained layers that share no weights; see architecture.num_layers")
    if max(kept) >= config.num_layers:
        raise BertjaxError(f"train.keep_layers has {max(kept)}, and the model's are 0 to {config.num_layers - 1}")
    for place, index in enumerate(kept):
        if any(kind(place) != kind(index) for kind in (config.window_of, config.has_attention_norm)):
            rule = f"start with 0, and keep global layers, here every {config.global_every}, in their places"
            raise BertjaxError(f"train.keep_layers puts layer {index} in the place of another kind; {rule}")
    encoder = checkpoint.params["encoder"]
    others = {name: part for name, part in encoder.items() if not re.fullmatch(r"layer_\d+", name)}
    layers = {f"layer_{place}": encoder[f"layer_{index}"] for place, index in enumerate(kept)}
    params = checkpoint.params | {"encoder": others | layers}
    return dataclasses.replace(
        checkpoint, params=params, config=dataclasses.replace(config, num_layers=len(kept)), adapter=None
    )
