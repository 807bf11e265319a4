"""Read and write the keys of Google's `bert_config.json`, which Transformers and PaddleNLP took over."""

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
_POOLER_ACTIVATIONS = _ACTIVATIONS | {"tanh": "tanh", "linear": "none"}


def read(values: Mapping[str, Any], keys: Mapping[str, str] = KEYS, defaults: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Return the fields of `ModelConfig` that a config gives. `defaults` has fields for the keys that it lacks."""
    stated = {"activation": "gelu_erf", **defaults}
    for ours, theirs in keys.items():
        value = values.get(theirs)
        if value is None:
            continue
        if ours == "pooler_activation":
            value = translate(theirs, value, _POOLER_ACTIVATIONS)
        elif ours.endswith("activation"):
            value = translate(theirs, value, _ACTIVATIONS)
        stated[ours] = value
    return {"classifier_dropout": stated.get("dropout", ModelConfig.dropout)} | stated


def write(config: ModelConfig, keys: Mapping[str, str] = KEYS) -> dict[str, Any]:
    """Return these fields of `config` under their keys."""
    values = {}
    for ours, theirs in keys.items():
        value = getattr(config, ours)
        values[theirs] = spell(value) if ours.endswith("activation") else value
    return values


def spell(activation: str) -> str:
    """Return Transformers' name for one of our activations."""
    return next(theirs for theirs, ours in _POOLER_ACTIVATIONS.items() if ours == activation)


def translate(key: str, value: Any, choices: Mapping[str, str]) -> str:
    """Return our name for a key's value, and refuse a value that is not among `choices`."""
    if str(value) not in choices:
        raise BertjaxError(f"{key} is {str(value)!r}; supported: {some(choices, len(choices))}")
    return choices[value]


def count(values: Mapping[str, Any], key: str, default: int) -> int:
    """Return a key's integer, for arithmetic that comes before `ModelConfig` can check it."""
    value = values.get(key)
    if value is None:
        return default
    if type(value) is not int:
        raise BertjaxError(f"{key} must be an integer, not {value!r}")
    return value


def section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return the object under a key, or an empty one."""
    value = values.get(key) or {}
    if not isinstance(value, Mapping):
        raise BertjaxError(f"{key} must be an object, not {value!r}")
    return value


def rope_theta(values: Mapping[str, Any], parameters: Mapping[str, Any], older: Any) -> Any:
    """Return the base in Transformers 5's `rope_parameters`, or else the `older` one. Refuse scaled positions."""
    unscaled = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    for settings in (values, section(values, "rope_scaling"), parameters):
        check(settings, unscaled)
    return parameters.get("rope_theta", older)


def check_head_size(values: Mapping[str, Any], key: str, stated: Mapping[str, Any]) -> None:
    """Refuse a config whose `key` gives the heads any size but the hidden size divided by their number."""
    hidden_size = count(stated, "hidden_size", 0)
    num_heads = count(stated, "num_heads", 0)
    if hidden_size and num_heads > 0:
        check(values, {key: hidden_size // num_heads})


def check(values: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    """Refuse any other value of the `required` keys, since such a model computes something else."""
    for key, value in required.items():
        if values.get(key) not in (None, value):
            raise BertjaxError(f"{key} is {values[key]!r}, and only {value!r} is supported")
