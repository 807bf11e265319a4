"""ERNIE: BERT with one more row added to every token. That row joins the position table, so it is written as BERT."""

from collections.abc import Mapping
from typing import Any

from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import POSITIONS, WORDS, Weights
from bertjax.base.errors import BertjaxError
from bertjax.core.model_config import ModelConfig

_TASKS, _THEIR_TASKS = "encoder/embeddings/tasks", "embeddings.task_type_embeddings"


class ErnieFamily(BertFamily):
    model_type, class_name, scope = "ernie", "Ernie", "ernie"

    def names(self, values: Mapping[str, Any], head: str | None) -> dict[str, str]:
        return super().names(values, head) | ({_TASKS: "{scope}." + _THEIR_TASKS} if values.get("use_task_id") else {})

    def adjust(self, weights: Weights, values: Mapping[str, Any]) -> None:
        _fold_task_type(weights, 0)

    def paddle_names(self, values: Mapping[str, Any]) -> dict[str, str]:
        return super().paddle_names(values) | ({_TASKS: _THEIR_TASKS} if values.get("use_task_id") else {})

    def paddle_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"norm_epsilon": ModelConfig.norm_epsilon}  # its class reads neither layer_norm_eps nor pool_act

    def paddle_adjust(self, weights: Weights, values: Mapping[str, Any]) -> None:
        """Paddle gives zeros for the padding id, whatever the table holds. A decoder uses the row as it is stored."""
        _fold_task_type(weights, values.get("task_id", 0))
        pad, words = values.get("pad_token_id", 0), weights.tensors[WORDS]
        has_decoder = "heads/masked_lm/bias" in weights.tensors
        if not has_decoder and type(pad) is int and 0 <= pad < len(words) and words[pad].any():
            weights.tensors[WORDS] = words.copy()
            weights.tensors[WORDS][pad] = 0
            weights.annotate(WORDS, f"with zeros in row {pad}, as Paddle gives for the padding id")


def _fold_task_type(weights: Weights, task: Any) -> None:
    if (table := weights.tensors.pop(_TASKS, None)) is None:
        return
    if type(task) is not int or not 0 <= task < len(table) or table.shape[1] != weights.tensors[POSITIONS].shape[1]:
        raise BertjaxError(f"task_id is {task!r}, and the task-type table has the shape {table.shape}")
    weights.tensors[POSITIONS] = weights.tensors[POSITIONS] + table[task]
    weights.annotate(_TASKS, f"row {task} is added to every position", POSITIONS)
