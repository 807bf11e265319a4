"""ALBERT is BERT with narrow embedding tables, and layers that share their weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertjax.architectures import bert_config
from bertjax.architectures.base import Architecture
from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import DECODER, Rule, Style, Table

_BIAS = "heads/masked_lm/bias"


class AlbertFamily(Architecture):
    """This reads and writes Transformers' `albert` models."""

    model_type = "albert"
    class_name = "Albert"
    scope = "albert"
    config_keys = bert_config.KEYS | {
        "embedding_size": "embedding_size",
        "layer_groups": "num_hidden_groups",
        "classifier_dropout": "classifier_dropout_prob",
    }
    defaults = {
        "embedding_size": 128,
        "num_layers": 12,
        "layer_groups": 1,
        "activation": "gelu_tanh",
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "classifier_dropout": 0.1,
    }
    required = {"inner_group_num": 1, "position_embedding_type": "absolute"}
    encoder_names = BertFamily.encoder_names | {
        "encoder/embedding_projection": "encoder.embedding_hidden_mapping_in",
        "heads/pooler": "pooler",
    }
    layer = "encoder.albert_layer_groups.{layer}.albert_layers.0"
    layer_names = {
        **{f"attention/{part}": f"attention.{part}" for part in ("query", "key", "value")},
        "attention/output": "attention.dense",
        "attention_norm": "attention.LayerNorm",
        "mlp/input": "ffn",
        "mlp/output": "ffn_output",
        "mlp_norm": "full_layer_layer_norm",
    }
    head_names = BertFamily.head_names | {
        "heads/masked_lm/transform": "predictions.dense",
        "heads/masked_lm/norm": "predictions.LayerNorm",
        _BIAS: "predictions.bias",
        DECODER: "predictions.decoder",
        "heads/next_sentence": "sop_classifier.classifier",
    }
    unread_keys = ("down_scale_factor=1", "gap_size=0", "net_structure_type=0", "num_memory_blocks=0", "layers_to_keep")

    def table(self, values: Mapping[str, Any], head: str | None, prefix: str, style: Style = Style()) -> Table:
        """The published files have two masked-LM biases that differ, and Transformers computes with the decoder's."""
        table = []
        for entry in super().table(values, head, prefix, style):
            if isinstance(entry, Rule) and entry.ours == _BIAS:
                entry = dataclasses.replace(entry, last_wins=True)
            table.append(entry)
        return table
