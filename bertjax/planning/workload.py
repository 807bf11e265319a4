"""The useful work in a training step or a forward pass, against which MFU is counted. Recomputation is not useful."""

from typing import Any

import numpy as np

from bertjax.core.batch import Batch
from bertjax.core.model_config import ModelConfig
from bertjax.training.task_step import TaskStep


def describe(task_step: TaskStep, batch: Batch) -> dict[str, Any]:
    config, compute = task_step.bert.config, task_step.bert_at(batch.token_ids.shape[1]).compute
    return {
        "layers": config.num_layers,
        "hidden": config.hidden_size,
        "length": batch.token_ids.shape[1],
        "tokens_per_chip": batch.token_ids.size // task_step.mesh.size,
        "dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "activation": config.activation,
        "dtype": compute.dtype,
        "attention": compute.attention,
    }


def useful_flops(task_step: TaskStep, batch: Batch) -> int:
    """Over all devices. A multiply-add is two FLOP, and the backward pass has two for each one of the forward pass."""
    config, train = task_step.bert.config, task_step.config
    length, layers = batch.token_ids.shape[1], range(config.num_layers)
    frozen = config.distinct_layers if train.freeze_encoder else train.freeze_layers
    passes = [1 if index * config.distinct_layers // len(layers) < frozen else 3 for index in layers]
    encoder = len(batch.token_ids) * sum(passes[index] * _multiply_adds(config, index, length) for index in layers)
    if task_step.lora:  # no kernel has a gradient; the thin matrices are not counted
        encoder -= batch.token_ids.size * passes.count(3) * _kernel_sizes(config)
    predictions = 0 if batch.masked_positions is None else batch.masked_positions.size
    return 2 * int(
        encoder + predictions * config.table_width * config.vocab_size * (2 if frozen or task_step.lora else 3)
    )


def forward_flops(config: ModelConfig, lengths: np.ndarray) -> float:
    """The encoder's, for sequences of these lengths. Neither padding nor attention between sequences counts."""
    return 2 * sum(
        float(_multiply_adds(config, index, lengths.astype(float)).sum()) for index in range(config.num_layers)
    )


def _multiply_adds(config: ModelConfig, layer: int, length: Any) -> Any:
    """For a sequence. In a local layer, only the scores within the window count."""
    reach = np.minimum(config.window_of(layer) or length, length - 1)
    scores = length * (2 * reach + 1) - reach * (reach + 1)
    return length * _kernel_sizes(config) + 2 * config.hidden_size * scores


def _kernel_sizes(config: ModelConfig) -> int:
    hidden = config.hidden_size
    projections = 2 * hidden * (hidden + config.kv_heads * config.head_size)
    return projections + (2 + config.gated_mlp) * hidden * config.intermediate_size
