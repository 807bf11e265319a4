"""DeBERTa-v3 has BERT's layers, whose scores also match each token's content with the other's relative position."""

import re
from collections.abc import Mapping
from typing import Any

from bertjax.architectures import bert_config
from bertjax.architectures.base import SCOPE, Architecture
from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import POSITIONS, TYPES, WORDS, Ignore, Style, Table
from bertjax.base.errors import BertjaxError
from bertjax.core.model_config import ModelConfig

_V3 = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
_TERMS = ["c2p", "p2c"]
_LATER_MASKED_LM = {
    "heads/masked_lm/transform": "lm_predictions.lm_head.dense",
    "heads/masked_lm/norm": "lm_predictions.lm_head.LayerNorm",
    "heads/masked_lm/bias": "lm_predictions.lm_head.bias",
}


class DebertaV3Family(Architecture):
    """Transformers calls DeBERTa-v3 `deberta-v2`. The published v2 models also have a convolution, and are refused."""

    model_type = "deberta-v2"
    class_name = "DebertaV2"
    scope = "deberta"
    config_keys = bert_config.KEYS | {"classifier_dropout": "cls_dropout", "pooler_activation": "pooler_hidden_act"}
    defaults = {"type_vocab_size": 0, "norm_epsilon": 1e-7, "pooler_activation": "gelu_erf"}
    required = {"conv_kernel_size": 0}
    blocks = {"relative_attention": "disentangled"}
    encoder_names = {
        WORDS: "embeddings.word_embeddings",
        "encoder/embedding_norm": "embeddings.LayerNorm",
        "encoder/relative/table": "encoder.rel_embeddings",
        "encoder/relative/norm": "encoder.LayerNorm",
    }
    layer = BertFamily.layer
    layer_names = BertFamily.layer_names | {
        f"attention/{part}": f"attention.self.{part}_proj" for part in ("query", "key", "value")
    }
    head_names = {ours: theirs for ours, theirs in BertFamily.head_names.items() if ours != "heads/next_sentence"}
    head_names["heads/pooler"] = "pooler.dense"
    unread_keys = ("legacy",)  # which only names tensors

    def read_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        stated = super().read_config(values)
        for key, value in _V3.items():  # their defaults are not v3's, so they must be stated
            if values.get(key) != value:
                raise BertjaxError(f"{key} is {values.get(key)!r}, and only DeBERTa-v3's {value!r} is supported")
        terms = values.get("pos_att_type")
        if sorted(re.findall(r"\w+", str(terms).lower())) != _TERMS:
            raise BertjaxError(f"pos_att_type is {terms!r}, and only DeBERTa-v3's 'p2c|c2p' is supported")
        buckets = bert_config.count(values, "position_buckets", -1)
        if buckets < 1:
            raise BertjaxError(f"position_buckets is {buckets}, and only distances in buckets are supported")
        hidden_size = stated.get("hidden_size")
        if hidden_size:
            bert_config.check(values, {"embedding_size": hidden_size, "pooler_hidden_size": hidden_size})
        bert_config.check_head_size(values, "attention_head_size", stated)

        max_distance = bert_config.count(values, "max_relative_positions", -1)
        if max_distance < 1:
            max_distance = stated.get("max_positions", 512)
        return stated | {
            "position_embedding": "learned" if values.get("position_biased_input", True) else "none",
            "relative_buckets": 2 * buckets,
            "relative_distance": max_distance,
        }

    def write_config(self, config: ModelConfig, values: Mapping[str, Any]) -> dict[str, Any]:
        return super().write_config(config, values) | {
            **_V3,
            "pos_att_type": _TERMS,
            "position_biased_input": config.position_embedding == "learned",
            "position_buckets": config.relative_buckets // 2,
            "max_relative_positions": config.relative_distance,
            "pooler_hidden_size": config.hidden_size,
        }

    def names(self, values: Mapping[str, Any], head: str | None) -> dict[str, str]:
        names = super().names(values, head)
        if not values.get("legacy", True):
            names |= _LATER_MASKED_LM

        if values.get("position_biased_input", True):
            names[POSITIONS] = SCOPE + "embeddings.position_embeddings"
        if values.get("type_vocab_size"):
            names[TYPES] = SCOPE + "embeddings.token_type_embeddings"
        return names

    def table(self, values: Mapping[str, Any], head: str | None, prefix: str, style: Style = Style()) -> Table:
        return [
            *super().table(values, head, prefix, style),
            Ignore(f"{prefix}embeddings.position_embeddings.*", "unused, as position_biased_input is false"),
            Ignore(
                f"{prefix}embeddings.word_embeddings._weight",
                "left from pretraining; Transformers does not read it either",
            ),
        ]
