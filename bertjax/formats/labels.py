"""The task that a checkpoint's heads are for, and its labels, in the keys that Transformers and PaddleNLP use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint

_BY_CLASS = {
    "SequenceClassification": "classifier",
    "TokenClassification": "tagger",
    "MultipleChoice": "choice",
    "QuestionAnswering": "span",
}
_PROBLEMS = {"multilabel": "multi_label_classification", "regress": "regression"}


def head_of_class(class_name: object) -> str | None:
    """Several heads have tensors called `classifier`, and only the name of the model's class tells them apart."""
    return next((head for suffix, head in _BY_CLASS.items() if suffix in str(class_name)), None)


def guess_head(subject: object, head: str) -> str:
    notice(f"{subject}: reading its head as a {head}; if it is not, name the model's class under `architectures`")
    return head


def task_head(heads: set[str]) -> str | None:
    return next((head for head in _BY_CLASS.values() if head in heads), None)


def class_suffix(heads: set[str], pretraining: str) -> str:
    """What follows `Bert` in the name of the class that has these heads."""
    for suffix, head in _BY_CLASS.items():
        if head in heads:
            return f"For{suffix}"
    if "discriminator" in heads:
        return pretraining
    if "masked_lm" in heads:
        return pretraining if "next_sentence" in heads else "ForMaskedLM"
    return "ForNextSentencePrediction" if "next_sentence" in heads else "Model"


def read_task(tensors: Mapping[str, np.ndarray], values: Mapping[str, Any]) -> dict[str, Any] | None:
    if (bias := tensors.get("heads/classifier/bias")) is not None:
        named = (task for task, problem in _PROBLEMS.items() if values.get("problem_type") == problem)
        return {"name": next(named, "classify" if bias.size > 1 else "regress"), "labels": _labels(values, bias.size)}
    if (bias := tensors.get("heads/tagger/bias")) is not None:
        return {"name": "tag", "labels": _labels(values, bias.size)}
    for head, task in ("choice", "choice"), ("span", "span"), ("masked_lm", "pretrain"):
        if any(name.startswith(f"heads/{head}/") for name in tensors):
            return {"name": task}
    return None


def write_task(checkpoint: Checkpoint) -> dict[str, Any]:
    tensors, task = checkpoint.tensors, checkpoint.task or {}
    if (bias := tensors.get("heads/classifier/bias", tensors.get("heads/tagger/bias"))) is None:
        return {}
    names = task.get("labels") or _labels({}, bias.size)
    has_problem = task.get("name") in _PROBLEMS and not task.get("is_logit")
    problem = {"problem_type": _PROBLEMS[task["name"]]} if has_problem else {}
    return {
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
        **problem,
    }


def _labels(values: Mapping[str, Any], classes: int) -> list[str]:
    names = values.get("id2label") or {}
    if isinstance(names, dict) and all(name == f"LABEL_{index}" for index, name in names.items()):
        return [f"LABEL_{index}" for index in range(classes)]  # placeholders often outlive a change of num_labels
    if not isinstance(names, dict) or set(names) != {str(index) for index in range(classes)}:
        remedy = f"give it the keys 0 to {classes - 1} in the model's config, or remove it"
        raise BertjaxError(f"id2label does not name the classifier's {classes} classes; {remedy}")
    return [str(names[str(index)]) for index in range(classes)]
