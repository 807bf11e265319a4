"""The keys of Google's `bert_config.json`, which Transformers and PaddleNLP took over."""

from collections.abc import Mapping
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.core.model_config import ModelConfig

KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "type_vocab_size": "type_vocab_size",
    "activation": "hidden_act",
    "norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "classifier_dropout": "classifier_dropout",
    "init_std": "initializer_range",
}
# The first spelling of each is the one written.
_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read(values: Mapping[str, Any], keys: Mapping[str, str] = KEYS) -> dict[str, Any]:
    """The fields of `ModelConfig` that `values` gives."""
    stated = {ours: values[theirs] for ours, theirs in keys.items() if values.get(theirs) is not None}
    activation = str(stated.get("activation", "gelu"))
    if activation not in _ACTIVATIONS:
        raise BertjaxError(
            f"{keys['activation']} is {activation!r}; supported: {some(_ACTIVATIONS, len(_ACTIVATIONS))}"
        )
    stated.setdefault("classifier_dropout", stated.get("dropout", ModelConfig.dropout))
    return stated | {"activation": _ACTIVATIONS[activation]}


def write(config: ModelConfig, keys: Mapping[str, str] = KEYS) -> dict[str, Any]:
    activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)
    return {theirs: activation if ours == "activation" else getattr(config, ours) for ours, theirs in keys.items()}


def check(values: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    """Any other value of these keys is a model that computes something else."""
    for key, value in required.items():
        if values.get(key) not in (None, value):
            raise BertjaxError(f"{key} is {values[key]!r}, and only {value!r} is supported")
