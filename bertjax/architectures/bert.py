"""These are BERT and its closest variants. A format that holds only BERT keeps its names in its own module."""

from collections.abc import Mapping
from typing import Any

from bertjax.architectures import bert_config
from bertjax.architectures.base import Architecture
from bertjax.architectures.remap import DECODER, LAYER, POSITIONS, TYPES, WORDS, Weights
from bertjax.core.checkpoint import Checkpoint


class BertFamily(Architecture):
    """This reads and writes Transformers' `bert` models, and reads PaddleNLP's."""

    model_type = "bert"
    class_name = "Bert"
    scope = "bert"
    config_keys = bert_config.KEYS
    required = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
    encoder_names = {
        WORDS: "embeddings.word_embeddings",
        POSITIONS: "embeddings.position_embeddings",
        TYPES: "embeddings.token_type_embeddings",
        "encoder/embedding_norm": "embeddings.LayerNorm",
        "heads/pooler": "pooler.dense",
    }
    layer = "encoder.layer.{layer}"
    layer_names = {
        **{f"attention/{part}": f"attention.self.{part}" for part in ("query", "key", "value")},
        "attention/output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp/input": "intermediate.dense",
        "mlp/output": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    head_names = {
        "heads/masked_lm/transform": "cls.predictions.transform.dense",
        "heads/masked_lm/norm": "cls.predictions.transform.LayerNorm",
        "heads/masked_lm/bias": "cls.predictions.bias",
        DECODER: "cls.predictions.decoder",
        "heads/next_sentence": "cls.seq_relationship",
        "heads/span": "qa_outputs",
        **dict.fromkeys(("heads/classifier", "heads/tagger", "heads/choice"), "classifier"),
    }

    def fits(self, checkpoint: Checkpoint) -> bool:
        return True

    def paddle_names(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Return PaddleNLP's names for the encoder's modules, under its scope."""
        layer = "encoder.layers.{layer}"
        names = {
            WORDS: "embeddings.word_embeddings",
            POSITIONS: "embeddings.position_embeddings",
            TYPES: "embeddings.token_type_embeddings",
            "encoder/embedding_norm": "embeddings.layer_norm",
            **{f"{LAYER}/attention/{part}": f"{layer}.self_attn.{part[0]}_proj" for part in ("query", "key", "value")},
            f"{LAYER}/attention/output": f"{layer}.self_attn.out_proj",
            f"{LAYER}/attention_norm": f"{layer}.norm1",
            f"{LAYER}/mlp/input": f"{layer}.linear1",
            f"{LAYER}/mlp/output": f"{layer}.linear2",
            f"{LAYER}/mlp_norm": f"{layer}.norm2",
            "heads/pooler": "pooler.dense",
        }
        if values.get("type_vocab_size") == 0:
            del names[TYPES]
        return names

    def paddle_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of `ModelConfig` that PaddleNLP's class does not take from BERT's keys."""
        return {"pooler_activation": "tanh" if values.get("pool_act", "tanh") == "tanh" else "none"}

    def paddle_adjust(self, weights: Weights, values: Mapping[str, Any]) -> None:
        """Change the tensors that were read from PaddleNLP, as `adjust` does for Transformers."""


class StructBertFamily(BertFamily):
    """StructBERT differs from BERT only in how it was pretrained."""

    model_type = "structbert"


class MegatronBertFamily(BertFamily):
    """Megatron-BERT has a norm before each sublayer and at the end, and none on the embeddings."""

    model_type = "megatron-bert"
    class_name = "MegatronBert"
    blocks = {"norm_position": "pre"}
    encoder_names = BertFamily.encoder_names | {"encoder/final_norm": "encoder.ln"}
    del encoder_names["encoder/embedding_norm"]
    layer_names = BertFamily.layer_names | {"attention_norm": "attention.ln", "mlp_norm": "ln"}

    def fits(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.norm_position == "pre"
