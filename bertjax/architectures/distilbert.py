"""DistilBERT is BERT without token types. The first layer of its classifier is our pooler."""

from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import DECODER, TYPES
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import ModelConfig


class DistilBertFamily(BertFamily):
    """This reads and writes Transformers' `distilbert` models."""

    model_type = "distilbert"
    class_name = "DistilBert"
    scope = "distilbert"
    config_keys = {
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
    blocks = {"type_vocab_size": 0, "pooler_activation": "relu"}
    encoder_names = {
        ours: theirs for ours, theirs in BertFamily.encoder_names.items() if ours not in (TYPES, "heads/pooler")
    }
    layer = "transformer.layer.{layer}"
    layer_names = {
        **{f"attention/{part}": f"attention.{part[0]}_lin" for part in ("query", "key", "value")},
        "attention/output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp/input": "ffn.lin1",
        "mlp/output": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }
    head_names = BertFamily.head_names | {
        "heads/pooler": "pre_classifier",
        "heads/masked_lm/transform": "vocab_transform",
        "heads/masked_lm/norm": "vocab_layer_norm",
        "heads/masked_lm/bias": "vocab_projector.bias",
        DECODER: "vocab_projector",
    }

    def fits(self, checkpoint: Checkpoint) -> bool:
        config = checkpoint.config
        heads = checkpoint.heads

        has_its_heads = "next_sentence" not in heads and (config.pooler_activation == "relu" or "pooler" not in heads)
        return not config.type_vocab_size and config.norm_epsilon == ModelConfig.norm_epsilon and has_its_heads
