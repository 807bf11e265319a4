"""A folder as PaddleNLP saves it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.architectures import BertFamily, ErnieFamily, bert_config, remap
from bertjax.architectures.remap import DECODER, SAME, WORDS, Style, Table
from bertjax.base.errors import BertjaxError
from bertjax.base.files import write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.formats import exporting, labels, shards, tokenizer_files
from bertjax.formats.config_files import MODEL_KEYS, ConfigFile
from bertjax.formats.containers import pdparams
from bertjax.formats.importing import Format, Overrides, assemble, find_prefix, read_weights

WEIGHTS = "model_state.pdparams"
OLD_CONFIG = "model_config.json"
_FAMILIES = {"bert": BertFamily(), "ernie": ErnieFamily()}
_STYLE = Style(layout=SAME, norm_scales=(".weight",), norm_biases=(".bias",), decoders=(".weight", "_weight"))
_HEADS = {
    "heads/masked_lm/transform": "cls.predictions.transform",
    "heads/masked_lm/norm": "cls.predictions.layer_norm",
    "heads/masked_lm/bias": "cls.predictions.decoder_bias",
    DECODER: "cls.predictions.decoder",
    "heads/next_sentence": "cls.seq_relationship",
}
# Old configs leave out defaults that differ from the weights' sizes, and the weights are right.
_FROM_SHAPES = ("vocab_size", "intermediate_size", "max_positions", "type_vocab_size")
_HARMLESS = ("encoder_class", "init_class", "num_classes", "num_choices", "pool_act", "enable_recompute", "dropout")


def table(family: BertFamily, values: Mapping[str, Any], head: str | None, prefix: str) -> Table:
    """Return the rules for a family's tensors. `head` says which of our heads the tensors called `classifier` are."""
    names = {ours: prefix + theirs for ours, theirs in family.paddle_names(values).items()}
    names |= _HEADS
    if head:
        names[f"heads/{head}"] = "classifier"
    return remap.modules(names, _STYLE)


def read(given: Path, overrides: Overrides) -> Checkpoint | None:
    """Read a folder or a file of weights. Return None if it is not Paddle's."""
    path = shards.find(given, [WEIGHTS]) if given.is_dir() else given
    if path is None or shards.suffix(path) != ".pdparams":
        return None
    source = shards.read(path, pdparams.read)
    prefix = find_prefix(source, BertFamily().anchor)
    values = _read_config(path)
    family = _find_family(values, prefix)
    bert_config.check(values, {"fuse": False})
    stated = {key: value for key, value in bert_config.read(values).items() if key not in _FROM_SHAPES}
    stated |= family.paddle_config(values)
    head = labels.head_of_class(values.get("architectures") or values.get("init_class"))
    if head is None and "classifier.bias" in source:
        head = labels.guess_head(path, "classifier")
    closed = f"{prefix}embeddings.", f"{prefix}encoder."
    weights = read_weights(path, source, table(family, values, head, prefix), stated.get("num_layers"), closed)
    family.paddle_adjust(weights, values)
    checkpoint = assemble("paddle", weights, stated, values, overrides, overrides.find_tokenizer(path.parent))
    values.report_unread((*MODEL_KEYS, *_HARMLESS))
    return checkpoint


def write(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the model as one of PaddleNLP's BERT classes."""
    checkpoint = exporting.with_token_types(checkpoint)
    config = checkpoint.config
    tensors = checkpoint.tensors
    heads = checkpoint.heads
    exporting.require_blocks(config)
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
    prefix = "" if class_name == "BertModel" else "bert."
    state = remap.write(tensors, table(BertFamily(), {}, labels.task_head(heads), prefix), config.num_layers)
    if "masked_lm" in heads:  # PaddleNLP loads each name of a tied tensor
        state[f"{_HEADS[DECODER]}.weight"] = tensors[WORDS]
        state[f"{_HEADS[DECODER]}.bias"] = tensors["heads/masked_lm/bias"]
    pdparams.write(folder / WEIGHTS, state)
    values = {"architectures": [class_name], "model_type": "bert", **bert_config.write(config)}
    values["pool_act"] = "tanh" if config.pooler_activation == "tanh" else "linear"
    values["fuse"] = False
    values |= labels.write_task(checkpoint)
    if "choice" in heads:  # the head scores any number, but PaddleNLP's class does not run without one
        values["num_choices"] = 2
        notice("config.json says num_choices is 2; change it there if your questions have more")
    write_json(folder / "config.json", values | tokenizer_files.padding_id(checkpoint))
    tokenizer_files.write_tokenizer(checkpoint, folder, needs_wordpiece="PaddleNLP's BertTokenizer")
    exporting.report_losses(checkpoint, "paddle")


def _read_config(path: Path) -> ConfigFile:
    """Read either config file. The old one nests the encoder's settings in the task model's, and the outer ones win."""
    values = ConfigFile(path.with_name("config.json"), path.with_name(OLD_CONFIG))
    arguments = values.get("init_args")
    if not isinstance(arguments, list):
        arguments = []
    inner: dict[str, Any] = {}
    for section in (*arguments, *map(values.get, _FAMILIES)):
        if isinstance(section, dict):
            inner.update(section)
    values.update(inner | values | {"encoder_class": inner.get("init_class", values.get("init_class"))})
    return values


def _find_family(values: Mapping[str, Any], prefix: str) -> BertFamily:
    """Return BERT or ERNIE, and refuse every other model that has the same tensor names."""
    stated = values.get("model_type") or values.get("encoder_class") or prefix.removesuffix(".") or "bert"
    name = str(stated).lower().removesuffix("model").partition("for")[0]
    if name not in _FAMILIES:
        raise BertjaxError(f"the model is a {stated}; from PaddleNLP, bertjax reads BERT and ERNIE")
    return _FAMILIES[name]


FORMAT = Format(read, {"paddle": write}, files=(OLD_CONFIG, *shards.patterns(WEIGHTS)), suffixes=(".pdparams",))
