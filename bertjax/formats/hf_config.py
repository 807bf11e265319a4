"""Transformers' `config.json`, for BERT and the families that share its encoder."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tokenizers import models

from bertjax.base.errors import BertjaxError, some
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import ModelConfig
from bertjax.formats import bert_config, labels, tokenizer_writer


class Family(NamedTuple):
    model_type: str
    class_name: str
    scope: str
    """What a model with heads calls its encoder"""


BERT = Family("bert", "Bert", "bert")
ROBERTA = Family("roberta", "Roberta", "roberta")
XLM_ROBERTA = Family("xlm-roberta", "XLMRoberta", "roberta")
DISTILBERT = Family("distilbert", "DistilBert", "distilbert")
MEGATRON_BERT = Family("megatron-bert", "MegatronBert", "bert")
ERNIE = Family("ernie", "Ernie", "ernie")
FAMILIES = {family.model_type: family for family in (BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, MEGATRON_BERT, ERNIE)}

_REQUIRED = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
_HEAD_ACTIVATION = "bertjax_masked_lm_activation"  # Transformers has one activation for the layers and the head
_DISTILBERT_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "dim",
    "num_layers": "n_layers",
    "num_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "max_positions": "max_position_embeddings",
    "activation": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
    "init_std": "initializer_range",
}


def find_family(values: Mapping[str, Any], names: Collection[str] = ()) -> Family:
    """Configs from before 2020 have no `model_type`; the tensors' names then tell."""
    scopes = {part for name in names for part in name.split(".")}
    model_type = values.get("model_type") or next(
        (one.model_type for one in FAMILIES.values() if one.scope in scopes), "bert"
    )
    if model_type == "structbert":  # it differs from BERT only in how it was pretrained
        return BERT
    if str(model_type) not in FAMILIES:
        raise BertjaxError(f"model_type is {model_type!r}; bertjax reads {some(FAMILIES, len(FAMILIES))}")
    return FAMILIES[model_type]


def family_for(checkpoint: Checkpoint, heads: set[str]) -> Family:
    """The family that computes what this model does. RoBERTa is a BERT with one token type and another tokenizer."""
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    if config.norm_position == "pre":
        return MEGATRON_BERT
    has_distilled_heads = "next_sentence" not in heads and (config.pooler_activation == "relu" or "pooler" not in heads)
    if not config.type_vocab_size and config.norm_epsilon == ModelConfig.norm_epsilon and has_distilled_heads:
        return DISTILBERT
    has_erf_head = "masked_lm" not in heads or (config.masked_lm_activation or config.activation) == "gelu_erf"
    if (config.position_offset or config.type_vocab_size == 1) and "next_sentence" not in heads and has_erf_head:
        by_tokenizer: dict[Any, Family] = {models.BPE: ROBERTA, models.Unigram: XLM_ROBERTA}
        return by_tokenizer.get(
            tokenizer and type(tokenizer.backend.model), ROBERTA if config.position_offset else BERT
        )
    return BERT


def unused_positions(family: Family, values: Mapping[str, Any]) -> int:
    """RoBERTa numbers positions from one past its padding id."""
    if family.scope != ROBERTA.scope:
        return 0
    if type(pad := values.get("pad_token_id", 1)) is not int or pad < 0:
        raise BertjaxError(f"pad_token_id is {pad!r}, and RoBERTa's positions are counted from it")
    return pad + 1


def read(family: Family, values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `ModelConfig` that `values` gives."""
    bert_config.check(values, _REQUIRED)
    if family == DISTILBERT:
        return (
            bert_config.read(values, _DISTILBERT_KEYS)
            | {"type_vocab_size": 0, "pooler_activation": "relu"}
            | _head(values)
        )
    stated = bert_config.read(values) | _head(values)
    stated["position_offset"] = unused_positions(family, values)
    if type(stated.get("max_positions")) is int:
        stated["max_positions"] -= stated["position_offset"]
    if family.scope == ROBERTA.scope and stated["activation"] != "gelu_erf":
        stated["masked_lm_activation"] = "gelu_erf"  # its head ignores hidden_act
    return stated | {"norm_position": "pre" if family == MEGATRON_BERT else "post"}


def write(family: Family, checkpoint: Checkpoint, heads: set[str]) -> dict[str, Any]:
    config = checkpoint.config
    values: dict[str, Any] = {
        "architectures": [family.class_name + labels.class_suffix(heads, "ForPreTraining")],
        "model_type": family.model_type,
        **bert_config.write(config, _DISTILBERT_KEYS if family == DISTILBERT else bert_config.KEYS),
        **tokenizer_writer.padding_id(checkpoint),
    }
    if config.position_offset and family.scope == ROBERTA.scope:
        values["pad_token_id"] = config.position_offset - 1
    values["max_position_embeddings"] += unused_positions(family, values)
    if has_two_activations(family, config, heads):
        values[_HEAD_ACTIVATION] = config.masked_lm_activation
    return values


def has_two_activations(family: Family, config: ModelConfig, heads: set[str]) -> bool:
    """Whether the masked-LM head needs an activation that Transformers would not give it."""
    differs = config.masked_lm_activation not in (None, config.activation)
    return differs and "masked_lm" in heads and family.scope != ROBERTA.scope


def _head(values: Mapping[str, Any]) -> dict[str, Any]:
    return {"masked_lm_activation": values.get(_HEAD_ACTIVATION)}
