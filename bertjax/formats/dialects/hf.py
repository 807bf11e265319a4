"""Hugging Face Transformers' names for BERT's tensors and settings."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bertjax.core import settings
from bertjax.core.errors import BertjaxError, some
from bertjax.core.model_config import ModelConfig
from bertjax.formats.remap import TRANSPOSE, Ignore, Rule, Table

_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "type_vocab_size": "type_vocab_size",
    "norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "classifier_dropout": "classifier_dropout",
    "init_std": "initializer_range",
}
_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# Any other value of these keys is a model that computes something else.
_REQUIRED = {"model_type": "bert", "position_embedding_type": "absolute", "is_decoder": False}

_WRAPPERS = ("", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod.")
_IN_EVERY_BERT = "encoder.layer.0.attention.self.query.weight"


def read_config(values: Mapping[str, Any]) -> ModelConfig:
    for key, required in _REQUIRED.items():
        if values.get(key, required) != required:
            raise BertjaxError(f"{key} is {values[key]!r}, and only {required!r} is supported")
    # Without it the file is not about BERT, and the head count cannot be told from shapes.
    if "num_attention_heads" not in values:
        raise BertjaxError("num_attention_heads is missing, so this is not a BERT config")
    activation = str(values.get("hidden_act", "gelu"))
    if activation not in _ACTIVATIONS:
        raise BertjaxError(f"hidden_act is {activation!r}; supported: {some(_ACTIVATIONS, len(_ACTIVATIONS))}")
    ours = {key: values[theirs] for key, theirs in _CONFIG_KEYS.items() if values.get(theirs) is not None}
    ours.setdefault("classifier_dropout", ours.get("dropout", ModelConfig.dropout))
    return settings.build(ModelConfig, ours | {"activation": _ACTIVATIONS[activation]})


def classifies_sequences(values: Mapping[str, Any]) -> bool:
    """Token and multiple-choice heads are called `classifier` too; only the class name tells them apart."""
    return not any(kind in str(values.get("architectures")) for kind in ("TokenClassification", "MultipleChoice"))


def read_labels(values: Mapping[str, Any], classes: int) -> list[str] | None:
    """A single-label classifier's class names; None for a head that regresses or picks several labels."""
    if classes < 2 or values.get("problem_type") not in (None, "single_label_classification"):
        return None
    names = values.get("id2label") or {str(index): f"LABEL_{index}" for index in range(classes)}
    if not isinstance(names, dict) or set(names) != {str(index) for index in range(classes)}:
        raise BertjaxError(f"id2label does not name the classifier's {classes} classes")
    return [str(names[str(index)]) for index in range(classes)]


def find_prefixes(names: Collection[str]) -> tuple[str, str]:
    """What stands before the names of the encoder's tensors, and before those of the heads."""
    for wrapper in _WRAPPERS:
        for encoder in f"{wrapper}bert.", wrapper:
            if encoder + _IN_EVERY_BERT in names:
                return encoder, wrapper
    raise BertjaxError(f"no tensor is named {_IN_EVERY_BERT}, with or without a usual prefix; found {some(names)}")


def table(encoder: str = "bert.", heads: str = "", *, classifier: bool = True) -> Table:
    embeddings, predictions = f"{encoder}embeddings", f"{heads}cls.predictions"
    our_layer, layer = "encoder/layer_{layer}", encoder + "encoder.layer.{layer}"
    return [
        Rule("encoder/embeddings/words", (f"{embeddings}.word_embeddings.weight", f"{predictions}.decoder.weight")),
        Rule("encoder/embeddings/positions", (f"{embeddings}.position_embeddings.weight",)),
        Rule("encoder/embeddings/types", (f"{embeddings}.token_type_embeddings.weight",)),
        *_norm("encoder/embedding_norm", f"{embeddings}.LayerNorm"),
        *_dense(f"{our_layer}/attention/query", f"{layer}.attention.self.query"),
        *_dense(f"{our_layer}/attention/key", f"{layer}.attention.self.key"),
        *_dense(f"{our_layer}/attention/value", f"{layer}.attention.self.value"),
        *_dense(f"{our_layer}/attention/output", f"{layer}.attention.output.dense"),
        *_norm(f"{our_layer}/attention_norm", f"{layer}.attention.output.LayerNorm"),
        *_dense(f"{our_layer}/mlp/input", f"{layer}.intermediate.dense"),
        *_dense(f"{our_layer}/mlp/output", f"{layer}.output.dense"),
        *_norm(f"{our_layer}/mlp_norm", f"{layer}.output.LayerNorm"),
        *_dense("heads/pooler", f"{encoder}pooler.dense"),
        *_dense("heads/masked_lm/transform", f"{predictions}.transform.dense"),
        *_norm("heads/masked_lm/norm", f"{predictions}.transform.LayerNorm"),
        Rule("heads/masked_lm/bias", (f"{predictions}.bias", f"{predictions}.decoder.bias")),
        *_dense("heads/next_sentence", f"{heads}cls.seq_relationship"),
        *(_dense("heads/classifier", f"{heads}classifier") if classifier else []),
        Ignore(f"{embeddings}.position_ids", "the buffer 0, 1, 2, ...", _counts_up),
        Ignore(f"{embeddings}.token_type_ids", "a buffer of zeros", lambda tensor: not tensor.any()),
    ]


def _dense(ours: str, theirs: str) -> list[Rule]:
    return [Rule(f"{ours}/kernel", (f"{theirs}.weight",), TRANSPOSE), Rule(f"{ours}/bias", (f"{theirs}.bias",))]


def _norm(ours: str, theirs: str) -> list[Rule]:
    return [
        Rule(f"{ours}/scale", (f"{theirs}.weight", f"{theirs}.gamma")),
        Rule(f"{ours}/bias", (f"{theirs}.bias", f"{theirs}.beta")),
    ]


def _counts_up(tensor: np.ndarray) -> bool:
    return np.array_equal(tensor.ravel(), np.arange(tensor.size).astype(tensor.dtype))
