"""A folder as PaddleNLP saves it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.base.files import read_optional_json, write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.schema import flatten
from bertjax.formats import exporting, labels, remap, shards, tokenizer_writer
from bertjax.formats import hf_names as hf
from bertjax.formats import paddle_names as paddle
from bertjax.formats.containers import pdparams
from bertjax.formats.importing import Request, Weights

WEIGHTS, OLD_CONFIG = "model_state.pdparams", "model_config.json"
_WORDS = "encoder/embeddings/words"


def find(folder: Path) -> Path | None:
    return shards.find(folder, [WEIGHTS])


def read(path: Path, request: Request) -> Checkpoint:
    source = shards.read(path, pdparams.read)
    encoder = hf.find_prefix(source)
    values = read_optional_json(path.with_name("config.json")) or read_optional_json(path.with_name(OLD_CONFIG))
    values = paddle.flatten_config(values)
    is_ernie = paddle.is_ernie(values, encoder)
    stated = paddle.read_config(values, is_ernie)
    head = labels.head_of_class(values.get("architectures") or values.get("init_class"))
    if head is None and "classifier.bias" in source:
        head = labels.guess_head(path, "classifier")
    has_task_types = bool(values.get("use_task_id"))
    table = paddle.table(encoder, head, types=values.get("type_vocab_size") != 0, task_types=has_task_types)
    weights = Weights.read(
        path, source, table, stated.get("num_layers"), (f"{encoder}embeddings.", f"{encoder}encoder.")
    )
    if has_task_types:
        weights.fold_task_type(values.get("task_id", 0))
    if is_ernie and "heads/masked_lm/bias" not in weights.tensors:  # the decoder uses the row as it is stored
        _zero_padding_row(weights, values)
    return weights.checkpoint("paddle", stated, values, request, request.find_tokenizer(path.parent))


def write(checkpoint: Checkpoint, folder: Path) -> None:
    checkpoint = exporting.with_token_types(checkpoint)
    config, tensors, heads = checkpoint.config, flatten(checkpoint.params), exporting.head_names(checkpoint)
    exporting.require(
        checkpoint,
        norm_position=("post",),
        activation=("gelu_erf", "relu"),
        masked_lm_activation=(config.activation,),
        pooler_activation=("tanh", "none"),
    )
    class_name = "Bert" + labels.class_suffix(heads, "ForPretraining")
    if "next_sentence" in heads and "masked_lm" not in heads:
        raise BertjaxError("it has no model with a next-sentence head alone; set architecture.pretraining_heads=false")
    table = paddle.table("" if class_name == "BertModel" else "bert.", labels.task_head(heads))
    state = remap.write(tensors, table, config.num_layers)
    if "masked_lm" in heads:  # PaddleNLP loads each name of a tied tensor
        state[f"{paddle.DECODER}.weight"], state[f"{paddle.DECODER}.bias"] = (
            tensors[_WORDS],
            tensors["heads/masked_lm/bias"],
        )
    pdparams.write(folder / WEIGHTS, state)
    values = {
        "architectures": [class_name],
        **paddle.write_config(config),
        **labels.write_task(tensors, checkpoint.task),
    }
    if "choice" in heads:  # the head scores any number, but PaddleNLP's class does not run without one
        values["num_choices"] = 2
        notice("config.json says num_choices is 2; change it there if your questions have more")
    write_json(folder / "config.json", values | tokenizer_writer.padding_id(checkpoint))
    tokenizer_writer.write(checkpoint, folder, needs_wordpiece="PaddleNLP's BertTokenizer")
    exporting.report_lost_pooling(checkpoint, "paddle")


def _zero_padding_row(weights: Weights, values: Mapping[str, Any]) -> None:
    """ERNIE's embedding layer gives zeros for the padding id, whatever its table holds."""
    pad, words = values.get("pad_token_id", 0), weights.tensors[_WORDS]
    if type(pad) is int and 0 <= pad < len(words) and words[pad].any():
        weights.tensors[_WORDS] = words.copy()
        weights.tensors[_WORDS][pad] = 0
        weights.annotate(_WORDS, f"with zeros in row {pad}, as Paddle gives for the padding id")
