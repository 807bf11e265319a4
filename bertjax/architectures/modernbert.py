"""ModernBERT: pre-norm layers with rotary positions and a gated MLP, most of them local."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertjax.architectures import bert_config
from bertjax.architectures.base import HEAD_ACTIVATION, Architecture
from bertjax.architectures.remap import DECODER, WORDS, Ignore, Rule, Style, Table
from bertjax.base.errors import BertjaxError
from bertjax.core.model_config import ModelConfig

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


class ModernBertFamily(Architecture):
    model_type, class_name, scope = "modernbert", "ModernBert", "model"
    config_keys = {
        **{ours: bert_config.KEYS[ours] for ours in bert_config.SIZES},
        "activation": "hidden_activation",
        "norm_epsilon": "norm_eps",
        "dropout": "mlp_dropout",
        "pooler": "classifier_pooling",
        "pooler_activation": "classifier_activation",
        "head_bias": "classifier_bias",
        "tied_decoder": "tie_word_embeddings",
        **{key: key for key in ("attention_dropout", "classifier_dropout")},
        **{key: key for key in ("norm_bias", "attention_bias", "mlp_bias", "decoder_bias")},
    }
    defaults = {
        "max_positions": 8192,
        "norm_epsilon": 1e-5,
        "pooler_activation": "gelu_erf",
        **dict.fromkeys(("dropout", "attention_dropout", "classifier_dropout"), 0.0),
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "head_bias"), False),
    }
    required = {"causal_mask": False, "is_causal": False}
    blocks = {
        "type_vocab_size": 0,
        "norm_position": "pre_and_embedding",
        "position_embedding": "rotary",
        "gated_mlp": True,
        "head_transform": "all",
    }
    encoder_names = {
        WORDS: "embeddings.tok_embeddings",
        "encoder/embedding_norm": "embeddings.norm",
        "encoder/final_norm": "final_norm",
    }
    layer = "layers.{layer}"
    layer_names = {
        "attention_norm": "attn_norm",
        "attention/{query,key,value}": "attn.Wqkv",
        "attention/output": "attn.Wo",
        "mlp_norm": "mlp_norm",
        "mlp/{gate,input}": "mlp.Wi",
        "mlp/output": "mlp.Wo",
    }
    head_names = dict.fromkeys(("heads/classifier", "heads/tagger", "heads/choice", "heads/span"), "classifier")
    token_keys = {"bos_token_id": "cls", "eos_token_id": "sep", "cls_token_id": "cls", "sep_token_id": "sep"}
    unread_keys = (
        *(
            "hidden_act",
            "layer_norm_eps",
            "position_embedding_type",
        ),  # published configs have them, and no code reads them
        *("deterministic_flash_attn", "reference_compile", "repad_logits_with_grad", "sparse_pred*"),
        "initializer_cutoff_factor",
    )

    def read_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        stated, ropes = super().read_config(values), bert_config.section(values, "rope_parameters")
        bert_config.translate("classifier_pooling", stated.get("pooler", "cls"), {"cls": "cls", "mean": "mean"})
        theta = bert_config.rope_theta(
            values, bert_config.section(ropes, _GLOBAL), values.get("global_rope_theta", 160000.0)
        )
        local = bert_config.rope_theta(
            values, bert_config.section(ropes, _LOCAL), values.get("local_rope_theta", 10000.0)
        )
        every, window = _global_every(values), bert_config.count(values, "local_attention", 128) // 2
        if every > 1 and window < 1:
            raise BertjaxError(f"local_attention must be at least 2, not {values['local_attention']}")
        # One activation serves every head.
        activation = stated["pooler_activation"]
        return stated | {
            "masked_lm_activation": None if activation == stated["activation"] else activation,
            "rope_theta": theta,
            "local_rope_theta": local or theta,
            "local_window": window if every > 1 else 0,
            "global_every": every,
        }

    def write_config(self, config: ModelConfig, values: Mapping[str, Any]) -> dict[str, Any]:
        """In the spellings of Transformers 4 and of 5, since 4 ignores the newer one without a word."""
        values = super().write_config(config, bert_config.NO_TOKEN_IDS | dict(values))
        if values["architectures"] == ["ModernBertForMaskedLM"]:
            values["classifier_activation"] = bert_config.spell(config.masked_lm_activation or config.activation)
            values.pop(HEAD_ACTIVATION, None)
        thetas = {_GLOBAL: config.rope_theta, _LOCAL: config.local_rope_theta}
        return values | {
            "embedding_dropout": config.dropout,
            "initializer_cutoff_factor": 2.0,  # Transformers' default, without which TEI refuses the config
            "local_attention": 2 * config.local_window or 128,
            "global_attn_every_n_layers": config.global_every if config.local_window else 1,
            "global_rope_theta": config.rope_theta,
            "local_rope_theta": config.local_rope_theta,
            "layer_types": [_LOCAL if config.window_of(index) else _GLOBAL for index in range(config.num_layers)],
            "rope_parameters": {kind: {"rope_type": "default", "rope_theta": one} for kind, one in thetas.items()},
        }

    def names(self, values: Mapping[str, Any], head: str | None) -> dict[str, str]:
        """Every class has one `head`, which belongs to whichever of our heads that class has."""
        names = {
            ours: theirs
            for ours, theirs in super().names(values, head).items()
            if ours != "heads/span" or head == "span"
        }
        owner = "pooler" if head in ("classifier", "choice") else head or "masked_lm"
        names |= {f"heads/{owner}/transform": "head.dense", f"heads/{owner}/norm": "head.norm"}
        decoder = DECODER if values.get("tie_word_embeddings", True) else "heads/masked_lm/output"
        return names if head else names | {decoder: "decoder", "heads/masked_lm/bias": "decoder.bias"}

    def table(self, values: Mapping[str, Any], head: str | None, prefix: str, style: Style = Style()) -> Table:
        entries = [
            dataclasses.replace(one, first_layer=1) if isinstance(one, Rule) and "attention_norm" in one.ours else one
            for one in super().table(values, head, prefix, style)
        ]
        decoder = [f"{self.outer(prefix)}decoder.{ending}" for ending in ("weight", "bias")]
        return entries + [Ignore(name, "left from pretraining, and unused by this head") for name in decoder if head]


def _global_every(values: Mapping[str, Any]) -> int:
    every, kinds = bert_config.count(values, "global_attn_every_n_layers", 3), values.get("layer_types")
    if kinds is None:
        return every

    def pattern(period: int) -> list[str]:
        return [_LOCAL if index % period else _GLOBAL for index in range(len(kinds))]

    periods = [max(every, 1), *range(1, len(kinds) + 1)] if isinstance(kinds, list) else []
    if (period := next((one for one in periods if pattern(one) == kinds), None)) is None:
        raise BertjaxError(f"layer_types must repeat one {_GLOBAL} and then any number of {_LOCAL}, and is {kinds}")
    return period
