"""Class weights and label smoothing. They change what is trained, and not the loss that evaluation reports."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.core.batch import Array, Batch
from bertjax.core.run_config import TrainConfig
from bertjax.core.schema import Params
from bertjax.core.task import Dataset
from bertjax.data.prepared import Prepared
from bertjax.data.sequences import Sequences
from bertjax.nn.outputs import Outputs
from bertjax.tasks.base import Task

Losses = Callable[[Outputs, Batch, Params], dict[str, Array]]

_LOSS_OF = {"classify": "label", "tag": "tag", "multilabel": "label", "rerank": "label"}
_BINARY = "multilabel", "rerank"


def check(task: Task, train: TrainConfig) -> None:
    if (train.class_weights or train.label_smoothing) and task.name not in _LOSS_OF:
        raise BertjaxError(f"train.class_weights and train.label_smoothing are for {some(_LOSS_OF)}, not {task.name!r}")
    labels = getattr(task, "labels", ())
    if train.class_weights != "balanced" and len(train.class_weights) not in (0, len(labels)):
        raise BertjaxError(
            f"train.class_weights has {len(train.class_weights)} numbers; give one for each of {some(labels, 12)}"
        )


def losses_for(task: Task, train: TrainConfig, data: Dataset | None) -> Losses:
    if not (train.class_weights or train.label_smoothing):
        return task.losses
    name, is_binary = _LOSS_OF[task.name], task.name in _BINARY
    weights = np.ones(len(task.labels))  # type: ignore[attr-defined]
    if train.class_weights and data is not None:
        counts, total = _counts(data, name, len(weights))
        present = np.maximum(counts, 1)
        if train.class_weights != "balanced":
            weights = np.array(train.class_weights)
        else:
            weights = np.maximum(total - counts, 1) / present if is_binary else (counts > 0) / present
        if not is_binary:  # the mean example weighs 1, so the gradient keeps its size
            weights = weights * max(total, 1) / ((counts @ weights) or 1)
    loss = functools.partial(_binary if is_binary else _categorical, weights.astype(np.float32), train.label_smoothing)
    return lambda outputs, batch, heads: {name: loss(outputs.logits, batch.targets[name])}


def _categorical(weights: np.ndarray, smoothing: float, logits: Array, labels: Array) -> Array:
    targets = (1 - smoothing) * jax.nn.one_hot(labels, len(weights)) + smoothing / len(weights)
    return -(weights * targets * jax.nn.log_softmax(logits)).sum(-1)


def _binary(weights: np.ndarray, smoothing: float, logits: Array, labels: Array) -> Array:
    """A label's weight is that of its positives."""
    targets = (1 - smoothing) * jnp.reshape(labels, logits.shape) + smoothing / 2
    return -(weights * targets * jax.nn.log_sigmoid(logits) + (1 - targets) * jax.nn.log_sigmoid(-logits)).mean(-1)


def _counts(data: Dataset, name: str, classes: int) -> tuple[np.ndarray, int]:
    """How often each class is the target, and how many targets there are."""
    counts, total = np.zeros(classes), 0
    for part in data.shards() if isinstance(data, Prepared) else [data]:
        assert isinstance(part, Sequences)
        if name in part.token_targets:
            targets = part.token_targets[name][part.token_targets[name] >= 0]
        elif name in part.targets:
            targets = part.targets[name][part.weights[name] > 0] if name in part.weights else part.targets[name]
        else:
            continue
        is_class = targets.dtype.kind == "i"
        counts += np.bincount(targets, minlength=classes) if is_class else targets.reshape(-1, classes).sum(0)
        total += len(targets)
    return counts, total
