"""ERNIE is BERT with a task's embedding added to every token."""

from collections.abc import Mapping
from typing import Any

from bertjax.architectures.base import SCOPE
from bertjax.architectures.bert import BertFamily
from bertjax.architectures.remap import POSITIONS, WORDS, Weights
from bertjax.base.errors import BertjaxError
from bertjax.core.model_config import ModelConfig

_TASKS = "encoder/embeddings/tasks"
_THEIR_TASKS = "embeddings.task_type_embeddings"


class ErnieFamily(BertFamily):
    """Reading folds the task's embedding into the position table, so the model is then written as BERT."""

    model_type = "ernie"
    class_name = "Ernie"
    scope = "ernie"

    def names(self, values: Mapping[str, Any], head: str | None) -> dict[str, str]:
        names = super().names(values, head)
        if values.get("use_task_id"):
            names[_TASKS] = SCOPE + _THEIR_TASKS
        return names

    def adjust(self, weights: Weights, values: Mapping[str, Any]) -> None:
        _fold_task_type(weights, 0)

    def paddle_names(self, values: Mapping[str, Any]) -> dict[str, str]:
        names = super().paddle_names(values)
        if values.get("use_task_id"):
            names[_TASKS] = _THEIR_TASKS
        return names

    def paddle_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"norm_epsilon": ModelConfig.norm_epsilon}  # its class reads neither layer_norm_eps nor pool_act

    def paddle_adjust(self, weights: Weights, values: Mapping[str, Any]) -> None:
        """Paddle gives zeros for the padding id, whatever the table holds. A decoder uses the row as it is stored."""
        _fold_task_type(weights, values.get("task_id", 0))
        pad = values.get("pad_token_id", 0)
        words = weights.tensors[WORDS]
        has_decoder = "heads/masked_lm/bias" in weights.tensors
        if not has_decoder and type(pad) is int and 0 <= pad < len(words) and words[pad].any():
            weights.tensors[WORDS] = words.copy()
            weights.tensors[WORDS][pad] = 0
            weights.annotate(WORDS, f"with zeros in row {pad}, as Paddle gives for the padding id")


def _fold_task_type(weights: Weights, task: Any) -> None:
    """Add the task's row of the task-type table to every position, and drop that table."""
    table = weights.tensors.pop(_TASKS, None)
    if table is None:
        return
    if type(task) is not int or not 0 <= task < len(table) or table.shape[1] != weights.tensors[POSITIONS].shape[1]:
        raise BertjaxError(f"task_id is {task!r}, and the task-type table has the shape {table.shape}")
    weights.tensors[POSITIONS] = weights.tensors[POSITIONS] + table[task]
    weights.annotate(_TASKS, f"row {task} is added to every position", POSITIONS)
