"""A TensorFlow 1 checkpoint as google-research/bert saves it, with `bert_config.json` beside it."""

import re
from pathlib import Path

from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_optional_json, read_text, write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.schema import flatten
from bertjax.formats import bert_config, exporting, labels, remap, tokenizer_writer
from bertjax.formats import google_names as google
from bertjax.formats.containers import tf_bundle
from bertjax.formats.importing import Request, Weights

PREFIX, CONFIG, STATE = "bert_model.ckpt", "bert_config.json", "checkpoint"
_EXACT_ACTIVATION = "bertjax_activation"  # "gelu" was the erf one in Google's code until February 2019, and tanh since
_ENDING = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")


def is_part(path: Path) -> bool:
    return bool(_ENDING.search(path.name))


def find(folder: Path) -> Path | None:
    """The prefix that TensorFlow's `checkpoint` file names, or else the folder's only one."""
    prefixes = sorted({_ENDING.sub("", path.name) for path in folder.iterdir() if is_part(path)})
    if len(prefixes) > 1 and (folder / STATE).is_file():
        latest = re.search(r'^model_checkpoint_path: *"(?:.*[/\\])?(.+)"', read_text(folder / STATE), re.MULTILINE)
        prefixes = [latest[1]] if latest and latest[1] in prefixes else prefixes
    if len(prefixes) > 1:
        raise BertjaxError(f"{folder} has several checkpoints, {some(prefixes)}; name one, as {folder / prefixes[-1]}")
    return folder / prefixes[0] if prefixes else None


def read(path: Path, request: Request) -> Checkpoint:
    prefix = path.with_name(_ENDING.sub("", path.name))
    source = tf_bundle.read(prefix)
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in source:
        raise BertjaxError("object-based TensorFlow 2 checkpoints, such as Model Garden's, are not supported")
    values = read_optional_json(prefix.with_name(CONFIG)) or read_optional_json(prefix.with_name("config.json"))
    bert_config.check(values, {"model_type": "bert"})
    stated = bert_config.read(values)
    weights = Weights.read(
        prefix, source, google.TABLE, stated.get("num_layers"), ("bert/embeddings/", "bert/encoder/")
    )
    is_open = values.get("hidden_act", "gelu") == "gelu"
    if is_open:
        stated["activation"] = values.get(_EXACT_ACTIVATION, "gelu_tanh")
    checkpoint = weights.checkpoint(
        "tf1", stated, values, request, request.find_tokenizer(prefix.parent, has_default=False)
    )
    if is_open and _EXACT_ACTIVATION not in values:
        request.announce_gelu(prefix, "its config does not say which GELU, and Google's code changed in February 2019")
    return checkpoint


def write(checkpoint: Checkpoint, folder: Path) -> None:
    checkpoint = exporting.with_token_types(checkpoint)
    config, tensors = checkpoint.config, flatten(checkpoint.params)
    exporting.require(
        checkpoint,
        norm_position=("post",),
        norm_epsilon=(1e-12, min(config.norm_epsilon, 1e-12)),  # float32 cannot tell a smaller one from 1e-12
        pooler_activation=("tanh",),
        masked_lm_activation=(config.activation,),
    )
    tf_bundle.write(folder / PREFIX, remap.write(tensors, google.TABLE, config.num_layers))
    activation = {"hidden_act": config.activation.partition("_")[0], _EXACT_ACTIVATION: config.activation}
    write_json(folder / CONFIG, bert_config.write(config) | activation | labels.write_task(tensors, checkpoint.task))
    (folder / STATE).write_text(f'model_checkpoint_path: "{PREFIX}"\nall_model_checkpoint_paths: "{PREFIX}"\n')
    tokenizer_writer.write(checkpoint, folder, needs_wordpiece="Google's code")
    exporting.report_lost_pooling(checkpoint, "tf1")
    if config.activation == "gelu_erf":
        notice("the model has the erf GELU; Google's code has computed the tanh one since February 2019")
