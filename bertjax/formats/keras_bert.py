"""A keras-bert model or its weights, in one HDF5 file. Its layers are numbered from 1."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.architectures import bert_config, remap
from bertjax.architectures.remap import LAYER, POSITIONS, SAME, TYPES, WORDS, Ignore, Rule, Style, Table
from bertjax.base.errors import BertjaxError, about
from bertjax.core.checkpoint import Checkpoint
from bertjax.formats.containers import hdf5
from bertjax.formats.importing import Format, Overrides, assemble, read_weights

_ATTENTION = "Encoder-{layer + 1}-MultiHeadSelfAttention"
_MLP = "Encoder-{layer + 1}-FeedForward"
# What a file of weights alone is taken to have. keras-bert's GELU has been the tanh one since June 2020.
_DEFAULTS = {"activation": "gelu_tanh", "norm_epsilon": 1e-14, "attention_dropout": 0.0}
_ACTIVATIONS = {"gelu": "gelu_tanh", "gelu_fallback": "gelu_tanh", "gelu_tensorflow": "gelu_erf", "relu": "relu"}
_MODULES = {
    WORDS: "Embedding-Token",
    POSITIONS: "Embedding-Position",
    TYPES: "Embedding-Segment",
    "encoder/embedding_norm": "Embedding-Norm",
    f"{LAYER}/attention_norm": f"{_ATTENTION}-Norm",
    f"{LAYER}/mlp_norm": f"{_MLP}-Norm",
    "heads/pooler": "NSP-Dense",
    "heads/masked_lm/transform": "MLM-Dense",
    "heads/masked_lm/norm": "MLM-Norm",
    "heads/masked_lm/bias": "MLM-Sim/bias",
    "heads/next_sentence": "NSP",
}
# A sublayer holds several dense layers, and tells them apart by a last character.
_LETTERED = {
    **{f"attention/{part}": (_ATTENTION, part[0]) for part in ("query", "key", "value", "output")},
    "mlp/input": (_MLP, "1"),
    "mlp/output": (_MLP, "2"),
}
TABLE: Table = [
    *remap.modules(_MODULES, Style("/kernel", SAME, "/bias", ("/gamma",), ("/beta",), tables=("/embeddings",))),
    *(
        Rule(f"{LAYER}/{ours}/{leaf}", (f"{sublayer}/{sublayer}_{symbol}{letter}",))
        for ours, (sublayer, letter) in _LETTERED.items()
        for leaf, symbol in (("kernel", "W"), ("bias", "b"))
    ),
    Ignore("optimizer_weights/*", "optimizer state"),
]


def read(path: Path, overrides: Overrides) -> Checkpoint | None:
    """Read an HDF5 file. Return None if it is not keras-bert's."""
    if path.is_dir() or path.suffix not in hdf5.SUFFIXES:
        return None
    file = hdf5.open_file(path)
    source = {_plain_name(name): tensor for name, tensor in file.tensors.items()}
    if f"{_MODULES[WORDS]}/embeddings" not in source:
        return None
    stated = _read_config(file.layers)
    layers = sum(name.endswith("-FeedForward") for name in file.layers)
    weights = read_weights(path, source, TABLE, layers, ("Embedding-", "Encoder-"))
    tokenizer = overrides.find_tokenizer(path.parent, has_default=False)
    checkpoint = assemble("keras-bert", weights, stated, {}, overrides, tokenizer)
    if stated["activation"] == "gelu_tanh":
        overrides.announce_gelu(path, "the file does not say which GELU, and keras-bert's changed in June 2020")
    return checkpoint


def _plain_name(path: str) -> str:
    """Drop the scope between a layer and its weight, which gains a number for each model that a session builds."""
    parts = path.split("/")
    return path if parts[0] == "optimizer_weights" else f"{parts[0]}/{parts[-1]}"


def _read_config(layers: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the fields of `ModelConfig` that the layers' configs give."""
    attention = layers.get(_ATTENTION.replace("{layer + 1}", "1"))
    mlp = layers.get(_MLP.replace("{layer + 1}", "1"))
    if attention is None or mlp is None:
        return dict(_DEFAULTS)
    with about("its attention is not BERT's"):
        bert_config.check(attention, {"activation": "linear", "history_only": False})
    activation = str(mlp.get("activation"))
    if activation not in _ACTIVATIONS:
        raise BertjaxError(f"its feed-forward activation is {activation!r}, which is not supported")
    dropout = layers.get("Embedding-Dropout", {}).get("rate", 0.0)
    return _DEFAULTS | {
        "num_heads": attention.get("head_num"),
        "activation": _ACTIVATIONS[activation],
        "norm_epsilon": layers.get("Embedding-Norm", {}).get("epsilon") or _DEFAULTS["norm_epsilon"],
        "dropout": dropout,
        "classifier_dropout": dropout,
    }


FORMAT = Format(read, suffixes=hdf5.SUFFIXES)
