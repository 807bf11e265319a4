"""Megatron-BERT: a norm before each sublayer and at the end, and none on the embeddings."""

from bertjax.architectures.bert import BertFamily
from bertjax.core.checkpoint import Checkpoint


class MegatronBertFamily(BertFamily):
    model_type, class_name = "megatron-bert", "MegatronBert"
    blocks = {"norm_position": "pre"}
    encoder_names = BertFamily.encoder_names | {"encoder/final_norm": "encoder.ln"}
    del encoder_names["encoder/embedding_norm"]
    layer_names = BertFamily.layer_names | {"attention_norm": "attention.ln", "mlp_norm": "ln"}

    def fits(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.norm_position == "pre"
