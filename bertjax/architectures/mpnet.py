"""MPNet has RoBERTa's positions and heads, no token types, and a bias by distance that all layers share."""

from collections.abc import Mapping
from typing import Any

from bertjax.architectures import bert_config
from bertjax.architectures.base import Architecture
from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import TYPES, Ignore, Style, Table
from bertjax.architectures.roberta import RobertaFamily
from bertjax.core.model_config import ModelConfig


class MpnetFamily(Architecture):
    """This reads and writes Transformers' `mpnet` models."""

    model_type = "mpnet"
    class_name = "MPNet"
    scope = "mpnet"
    config_keys = {ours: theirs for ours, theirs in bert_config.KEYS.items() if ours != "type_vocab_size"}
    required = {"relative_attention_num_buckets": 32}  # Transformers' arithmetic takes no other
    blocks = {"type_vocab_size": 0, "relative_attention": "bias"}
    masked_lm_activation = "gelu_erf"
    encoder_names = {ours: theirs for ours, theirs in BertFamily.encoder_names.items() if ours != TYPES}
    encoder_names["encoder/relative/table"] = "encoder.relative_attention_bias"
    layer = BertFamily.layer
    layer_names = BertFamily.layer_names | {
        **{f"attention/{part}": f"attention.attn.{part[0]}" for part in ("query", "key", "value", "output")},
        "attention_norm": "attention.LayerNorm",
    }
    head_names = {ours: theirs for ours, theirs in RobertaFamily.head_names.items() if ours != "heads/next_sentence"}

    def position_offset(self, values: Mapping[str, Any]) -> int:
        """Its padding id is 1, whatever the config says."""
        return 2

    def write_config(self, config: ModelConfig, values: Mapping[str, Any]) -> dict[str, Any]:
        return super().write_config(config, values) | dict(self.required)  # TEI has no default for it

    def names(self, values: Mapping[str, Any], head: str | None) -> dict[str, str]:
        names = super().names(values, head)
        if head == "classifier":
            names["heads/pooler"] = "classifier.dense"
        return names

    def table(self, values: Mapping[str, Any], head: str | None, prefix: str, style: Style = Style()) -> Table:
        unused = Ignore(f"{prefix}pooler.dense.*", "unused, as MPNet's classifier has a pooling layer of its own")
        return [*super().table(values, head, prefix, style), unused]
