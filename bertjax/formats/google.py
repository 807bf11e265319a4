"""A TensorFlow 1 checkpoint as google-research/bert saves it, with `bert_config.json` beside it."""

import re
from pathlib import Path

from bertjax.architectures import BertFamily, bert_config, remap
from bertjax.architectures.remap import LAYER, POSITIONS, SAME, TYPES, WORDS, Ignore, Style, Table
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_text, write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.formats import exporting, labels, tokenizer_files
from bertjax.formats.config_files import MODEL_KEYS, ConfigFile
from bertjax.formats.containers import tf_bundle
from bertjax.formats.importing import Format, Overrides, assemble, read_weights

PREFIX = "bert_model.ckpt"
CONFIG = "bert_config.json"
STATE = "checkpoint"
_EXACT_ACTIVATION = "bertjax_activation"  # "gelu" was the erf one in Google's code until February 2019, and tanh since
_ENDING = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_LAYER = "bert/encoder/layer_{layer}"
_MODULES = {
    WORDS: "bert/embeddings/word_embeddings",
    POSITIONS: "bert/embeddings/position_embeddings",
    TYPES: "bert/embeddings/token_type_embeddings",
    "encoder/embedding_norm": "bert/embeddings/LayerNorm",
    **{f"{LAYER}/{ours}": f"{_LAYER}/{theirs.replace('.', '/')}" for ours, theirs in BertFamily.layer_names.items()},
    "heads/pooler": "bert/pooler/dense",
    "heads/masked_lm/transform": "cls/predictions/transform/dense",
    "heads/masked_lm/norm": "cls/predictions/transform/LayerNorm",
    "heads/masked_lm/bias": "cls/predictions/output_bias",
}
_OUTPUTS = {"heads/next_sentence": "cls/seq_relationship/", "heads/span": "cls/squad/", "heads/classifier": ""}
_VARIABLE_ENDINGS = ("kernel", "bias", "gamma", "beta", "_embeddings", "output_weights")
_TRAINING_STATE = ("global_step", "beta[12]_power*", "*loss_scale*", "*good_steps", "*bad_steps")
TABLE: Table = [
    *remap.modules(_MODULES, Style("/kernel", SAME, "/bias", ("/gamma",), ("/beta",), tables=("",))),
    *remap.modules(_OUTPUTS, Style("output_weights", bias="output_bias")),  # unlike a `kernel`, these are [out, in]
    # Every optimizer names a slot after its variable: kernel/adam_m, kernel/Adam_1, kernel/LAMB.
    *(Ignore(f"*{ending}/*", "an optimizer slot") for ending in _VARIABLE_ENDINGS),
    *(Ignore(pattern, "training state") for pattern in _TRAINING_STATE),
]


def _find(folder: Path) -> Path | None:
    """Return the prefix that TensorFlow's `checkpoint` file names, or else the folder's only one."""
    prefixes = sorted({_ENDING.sub("", path.name) for path in folder.iterdir() if _ENDING.search(path.name)})
    if len(prefixes) > 1 and (folder / STATE).is_file():
        latest = re.search(r'^model_checkpoint_path: *"(?:.*[/\\])?(.+)"', read_text(folder / STATE), re.MULTILINE)
        if latest and latest[1] in prefixes:
            return folder / latest[1]
    if len(prefixes) > 1:
        raise BertjaxError(f"{folder} has several checkpoints, {some(prefixes)}; name one, as {folder / prefixes[-1]}")
    return folder / prefixes[0] if prefixes else None


def read(path: Path, overrides: Overrides) -> Checkpoint | None:
    """Read a folder, or any one file of a checkpoint. Return None if it is not TensorFlow's."""
    prefix = _find(path) if path.is_dir() else path.with_name(_ENDING.sub("", path.name))
    if prefix is None or prefix == path:
        return None
    source = tf_bundle.read(prefix)
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in source:
        raise BertjaxError("object-based TensorFlow 2 checkpoints, such as Model Garden's, are not supported")
    values = ConfigFile(prefix.with_name(CONFIG), prefix.with_name("config.json"))
    bert_config.check(values, {"model_type": "bert"})
    stated = bert_config.read(values)
    weights = read_weights(prefix, source, TABLE, stated.get("num_layers"), ("bert/embeddings/", "bert/encoder/"))
    is_plain_gelu = values.get("hidden_act", "gelu") == "gelu"
    if is_plain_gelu:
        stated["activation"] = values.get(_EXACT_ACTIVATION, "gelu_tanh")
    tokenizer = overrides.find_tokenizer(prefix.parent, has_default=False)
    checkpoint = assemble("tf1", weights, stated, values, overrides, tokenizer)
    values.report_unread(MODEL_KEYS)
    if is_plain_gelu and _EXACT_ACTIVATION not in values:
        overrides.announce_gelu(
            prefix, "its config does not say which GELU, and Google's code changed in February 2019"
        )
    return checkpoint


def write(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the model as Google's code would have saved it."""
    checkpoint = exporting.with_token_types(checkpoint)
    config = checkpoint.config
    exporting.require_blocks(config)
    exporting.require(
        checkpoint,
        norm_position=("post",),
        activation=("gelu_erf", "gelu_tanh", "relu"),
        norm_epsilon=(1e-12, min(config.norm_epsilon, 1e-12)),  # float32 cannot tell a smaller one from 1e-12
        pooler_activation=("tanh",),
        masked_lm_activation=(config.activation,),
    )
    tf_bundle.write(folder / PREFIX, remap.write(checkpoint.tensors, TABLE, config.num_layers))
    activation = {"hidden_act": config.activation.partition("_")[0], _EXACT_ACTIVATION: config.activation}
    write_json(folder / CONFIG, bert_config.write(config) | activation | labels.write_task(checkpoint))
    (folder / STATE).write_text(f'model_checkpoint_path: "{PREFIX}"\nall_model_checkpoint_paths: "{PREFIX}"\n')
    tokenizer_files.write_tokenizer(checkpoint, folder, needs_wordpiece="Google's code")
    exporting.report_losses(checkpoint, "tf1")
    if config.activation == "gelu_erf":
        notice("the model has the erf GELU; Google's code has computed the tanh one since February 2019")


_FILES = [f"{PREFIX}.{ending}" for ending in ("index", "meta", "data-?????-of-?????")]
FORMAT = Format(read, {"tf1": write}, files=(CONFIG, STATE, *_FILES), pointer=STATE)
