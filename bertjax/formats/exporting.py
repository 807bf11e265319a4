"""The steps that writing several foreign formats share."""

import dataclasses

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import Pooling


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


def report_losses(checkpoint: Checkpoint, format: str) -> None:
    if checkpoint.pooling != Pooling():
        notice(f"{format} has no place for the model's {checkpoint.pooling}; the hf and native formats keep it")
    if checkpoint.config.position_offset:
        notice(f"in {format}, positions do not skip the padding id, so outputs differ for rows padded on the left")
