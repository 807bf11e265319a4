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
SIZES = ("vocab_size", "hidden_size", "num_layers", "num_heads", "intermediate_size", "max_positions", "init_std")
# Some config classes would otherwise take the ids of their published vocabulary.
NO_TOKEN_IDS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
# The first spelling of each is the one written.
_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_pytorch_tanh": "gelu_tanh",  # the only one that TEI reads
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_OF_POOLERS = _ACTIVATIONS | {"tanh": "tanh", "linear": "none"}


def read(values: Mapping[str, Any], keys: Mapping[str, str] = KEYS, defaults: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The fields of `ModelConfig` that `values` gives, or else `defaults`, which are in our words."""
    stated = {"activation": "gelu_erf", **defaults}
    for ours, theirs in keys.items():
        if (value := values.get(theirs)) is not None:
            stated[ours] = translate(theirs, value, _spellings(ours)) if ours.endswith("activation") else value
    return {"classifier_dropout": stated.get("dropout", ModelConfig.dropout)} | stated


def write(config: ModelConfig, keys: Mapping[str, str] = KEYS) -> dict[str, Any]:
    values = {ours: getattr(config, ours) for ours in keys}
    return {keys[ours]: spell(value) if ours.endswith("activation") else value for ours, value in values.items()}


def spell(activation: str) -> str:
    return next(theirs for theirs, ours in _OF_POOLERS.items() if ours == activation)


def translate(key: str, value: Any, choices: Mapping[str, str]) -> str:
    if str(value) not in choices:
        raise BertjaxError(f"{key} is {str(value)!r}; supported: {some(choices, len(choices))}")
    return choices[value]


def count(values: Mapping[str, Any], key: str, default: int) -> int:
    """For a key that is computed with before `ModelConfig` checks it."""
    value = default if values.get(key) is None else values[key]
    if type(value) is not int:
        raise BertjaxError(f"{key} must be an integer, not {value!r}")
    return value


def section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(value := values.get(key) or {}, Mapping):
        raise BertjaxError(f"{key} must be an object, not {value!r}")
    return value


def rope_theta(values: Mapping[str, Any], parameters: Mapping[str, Any], older: Any) -> Any:
    """The base in Transformers 5's `rope_parameters`, or else the `older` one. Scaled positions are refused."""
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    for one in values, section(values, "rope_scaling"), parameters:
        check(one, plain)
    return parameters.get("rope_theta", older)


def check_head_size(values: Mapping[str, Any], key: str, stated: Mapping[str, Any]) -> None:
    hidden, heads = count(stated, "hidden_size", 0), count(stated, "num_heads", 0)
    if hidden and heads > 0:
        check(values, {key: hidden // heads})


def _spellings(field: str) -> Mapping[str, str]:
    return _OF_POOLERS if field == "pooler_activation" else _ACTIVATIONS


def check(values: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    """Any other value of these keys is a model that computes something else."""
    for key, value in required.items():
        if values.get(key) not in (None, value):
            raise BertjaxError(f"{key} is {values[key]!r}, and only {value!r} is supported")
