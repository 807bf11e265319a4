"""NomicBERT is BERT with rotary positions, a gated MLP, and no biases in its layers' matmuls."""

from collections.abc import Mapping
from typing import Any

from bertjax.architectures import bert_config
from bertjax.architectures.base import Architecture
from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import POSITIONS
from bertjax.core.model_config import ModelConfig

# The model's original code, which Transformers 4 runs from the Hub, has GPT-2's names.
_ORIGINAL_KEYS = {
    "hidden_size": "n_embd",
    "num_layers": "n_layer",
    "num_heads": "n_head",
    "intermediate_size": "n_inner",
    "max_positions": "n_positions",
    "norm_epsilon": "layer_norm_epsilon",
    "dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
}
_ORIGINAL_SETTINGS = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    **dict.fromkeys(("prenorm", "parallel_block", "causal", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx"), False),
}


class NomicBertFamily(Architecture):
    """This reads and writes `nomic_bert` models, for Transformers and for the model's original code."""

    model_type = "nomic_bert"
    class_name = "NomicBert"
    scope = "nomic_bert"
    config_keys = bert_config.KEYS
    required = _ORIGINAL_SETTINGS | {
        "scale_attn_weights": True,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": None,
        "moe_every_n_layers": 0,
    }
    defaults = {"activation": "silu", "max_positions": 2048, "dropout": 0.0, "attention_dropout": 0.0}
    blocks = {"position_embedding": "rotary", "gated_mlp": True, "attention_bias": False, "mlp_bias": False}
    encoder_names = {ours: theirs for ours, theirs in BertFamily.encoder_names.items() if ours != POSITIONS}
    encoder_names["encoder/embedding_norm"] = "emb_ln"
    layer = "encoder.layers.{layer}"
    layer_names = {
        "attention/{query,key,value}": "attn.Wqkv",
        "attention/output": "attn.out_proj",
        "attention_norm": "norm1",
        "mlp/input": "mlp.fc11",
        "mlp/gate": "mlp.fc12",
        "mlp/output": "mlp.fc2",
        "mlp_norm": "norm2",
    }
    head_names = {ours: theirs for ours, theirs in BertFamily.head_names.items() if ours != "heads/next_sentence"}
    head_names["heads/masked_lm/norm"] = "cls.predictions.transform.layer_norm"
    absent_classes = ("choice", "span")
    has_pooler = False  # only its classifier asks for one
    unread_keys = (
        *("auto_map", "*_pdrop", "fused_*", "use_flash_attn", "use_xentropy", "dense_seq_output", "summary_*"),
        *("pad_vocab_size_multiple", "reorder_and_upcast_attn", "parallel_block_tied_norm", "max_trained_positions"),
    )

    def read_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        stated = super().read_config(values)
        for ours, theirs in _ORIGINAL_KEYS.items():
            if values.get(theirs) is not None and values.get(self.config_keys[ours]) is None:
                stated[ours] = values[theirs]
        if values.get("n_positions") is not None:  # max_position_embeddings may be only the length of pretraining
            lengths = (bert_config.count(values, key, 0) for key in ("n_positions", "max_position_embeddings"))
            stated["max_positions"] = max(lengths)
        bert_config.check_head_size(values, "head_dim", stated)
        parameters = bert_config.section(values, "rope_parameters")
        stated["rope_theta"] = bert_config.rope_theta(values, parameters, values.get("rotary_emb_base", 1000.0))
        return stated

    def write_config(self, config: ModelConfig, values: Mapping[str, Any]) -> dict[str, Any]:
        """Write both Transformers' spelling and that of the original code, which is the one that TEI reads."""
        values = super().write_config(config, values)
        values["rope_parameters"] = {"rope_type": "default", "rope_theta": config.rope_theta}
        if config.activation != "silu":  # TEI runs only SwiGLU
            return values
        original = {theirs: getattr(config, ours) for ours, theirs in _ORIGINAL_KEYS.items()}
        return values | original | _ORIGINAL_SETTINGS | {"rotary_emb_base": config.rope_theta}

    def as_loaded(self) -> Architecture:
        return _Loaded()


class _Loaded(NomicBertFamily):
    """These are the modules' names once Transformers has loaded the model."""

    encoder_names = NomicBertFamily.encoder_names | {"encoder/embedding_norm": "embeddings.LayerNorm"}
    layer = "layers.{layer}"
    layer_names = {
        **{f"attention/{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value", "output")},
        "attention_norm": "post_attention_layernorm",
        "mlp/input": "mlp.up_proj",
        "mlp/gate": "mlp.gate_proj",
        "mlp/output": "mlp.down_proj",
        "mlp_norm": "post_mlp_layernorm",
    }
