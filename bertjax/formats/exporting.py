"""The steps that writing several foreign formats share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import BLOCKS, ModelConfig, Pooling


def with_token_types(checkpoint: Checkpoint) -> Checkpoint:
    """For a format that always has a table of token types. Zeros compute the same as no table."""
    if checkpoint.config.type_vocab_size:
        return checkpoint
    zeros = {"encoder/embeddings/types": np.zeros((2, checkpoint.config.hidden_size), np.float32)}
    config = dataclasses.replace(checkpoint.config, type_vocab_size=2)
    return checkpoint.with_tensors(checkpoint.tensors | zeros, config=config)


def require(checkpoint: Checkpoint, **allowed: tuple[object, ...]) -> None:
    """Refuse a model with another value for one of these config fields. A head's field counts only with its head."""
    config, heads = checkpoint.config, checkpoint.heads
    for key, values in allowed.items():
        head = key.removesuffix("_activation")
        value = config.activation if getattr(config, key) is None else getattr(config, key)
        if (head == key or head in heads) and value not in values:
            changes = f"; architecture.{key}={values[0]} converts it, with changed outputs"
            remedy = "" if key in ("norm_position", "type_vocab_size") else changes
            choices = " or ".join(map(str, dict.fromkeys(values)))
            raise BertjaxError(f"its {key} is always {choices}, and the model's is {value}{remedy}")


def require_blocks(config: ModelConfig, stated: Mapping[str, Any] = {}) -> None:
    """Refuse a model that would be read back with other building blocks: those `stated`, or else BERT's."""
    keys = (*BLOCKS, "pooler")
    read_back = {key: stated.get(key, getattr(ModelConfig, key)) for key in keys}
    if read_back["num_kv_heads"] == config.num_heads:
        read_back["num_kv_heads"] = None
    if lost := [f"{key}={getattr(config, key)}" for key in keys if getattr(config, key) != read_back[key]]:
        raise BertjaxError(f"it has no way to say {some(lost, len(lost))}")


def report_losses(checkpoint: Checkpoint, format: str) -> None:
    if checkpoint.pooling != Pooling():
        notice(f"{format} has no place for the model's pooling and prompts, which are in serving.json")
    if checkpoint.config.position_offset:
        notice(f"in {format}, positions do not skip the padding id, so outputs differ for rows padded on the left")
