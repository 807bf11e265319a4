"""RoBERTa and XLM-RoBERTa are BERT with one token type, another tokenizer, and positions that do not start at 0."""

from collections.abc import Mapping
from typing import Any

from tokenizers import models

from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import DECODER, Ignore, Style, Table
from bertjax.base.errors import BertjaxError
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import ModelConfig


class RobertaFamily(BertFamily):
    """This reads and writes Transformers' `roberta` models."""

    model_type = "roberta"
    class_name = "Roberta"
    scope = "roberta"
    masked_lm_activation = "gelu_erf"
    head_names = BertFamily.head_names | {
        "heads/masked_lm/transform": "lm_head.dense",
        "heads/masked_lm/norm": "lm_head.layer_norm",
        "heads/masked_lm/bias": "lm_head.bias",
        DECODER: "lm_head.decoder",
        "heads/classifier": "classifier.out_proj",
    }

    def fits(self, checkpoint: Checkpoint) -> bool:
        config = checkpoint.config
        heads = checkpoint.heads
        has_its_tokens = config.type_vocab_size == 1 and _has_tokenizer(checkpoint, models.BPE, models.Unigram)
        has_erf_head = "masked_lm" not in heads or (config.masked_lm_activation or config.activation) == "gelu_erf"
        return (has_its_tokens or config.position_offset > 0) and has_erf_head and "next_sentence" not in heads

    def position_offset(self, values: Mapping[str, Any]) -> int:
        pad = values.get("pad_token_id", 1)
        if type(pad) is not int or pad < 0:
            raise BertjaxError(f"pad_token_id is {pad!r}, and RoBERTa's positions are counted from it")
        return pad + 1

    def write_config(self, config: ModelConfig, values: Mapping[str, Any]) -> dict[str, Any]:
        if config.position_offset:
            values = {**values, "pad_token_id": config.position_offset - 1}
        return super().write_config(config, values)

    def names(self, values: Mapping[str, Any], head: str | None) -> dict[str, str]:
        names = super().names(values, head)
        if head == "classifier":
            names["heads/pooler"] = "classifier.dense"
        return names

    def table(self, values: Mapping[str, Any], head: str | None, prefix: str, style: Style = Style()) -> Table:
        unused = Ignore(f"{prefix}pooler.dense.*", "unused, as RoBERTa's classifier has a pooling layer of its own")
        return [*super().table(values, head, prefix, style), unused]


class XlmRobertaFamily(RobertaFamily):
    """XLM-RoBERTa is RoBERTa with a Unigram tokenizer."""

    model_type = "xlm-roberta"
    class_name = "XLMRoberta"

    def fits(self, checkpoint: Checkpoint) -> bool:
        return super().fits(checkpoint) and _has_tokenizer(checkpoint, models.Unigram)


def _has_tokenizer(checkpoint: Checkpoint, *model_classes: type) -> bool:
    return checkpoint.tokenizer is not None and isinstance(checkpoint.tokenizer.backend.model, model_classes)
