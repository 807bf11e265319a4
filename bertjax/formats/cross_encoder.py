"""The scale of a cross-encoder's scores: the activation that sentence-transformers applies, and `problem_type`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.base.files import read_optional_json
from bertjax.core import unrun
from bertjax.core.checkpoint import Checkpoint
from bertjax.formats.sentence_transformers import MODEL_SETTINGS

_CLASSES = {
    "none": "torch.nn.modules.linear.Identity",
    "sigmoid": "torch.nn.modules.activation.Sigmoid",
    "tanh": "torch.nn.modules.activation.Tanh",
}
_BY_CLASS_NAME = {path.rpartition(".")[2]: activation for activation, path in _CLASSES.items()}
_SECTION = "sentence_transformers"
_KEY = "activation_fn"
_OLD_KEY = "sbert_ce_default_activation_function"


def read_task(task: dict[str, Any] | None, values: Mapping[str, Any], folder: Path) -> dict[str, Any] | None:
    """Return the task that the config `values` gave, with what the folder says about its scores."""
    if task is None or task["name"] not in ("classify", "multilabel", "regress"):
        return task
    if task["name"] == "regress" and values.get("problem_type") is None:
        task = task | {"is_logit": True}
    declared = _declared(values, folder)
    if declared is None:
        return task
    class_name = declared.rpartition(".")[2] if declared.startswith("torch.") else ""
    activation = _BY_CLASS_NAME.get(class_name)
    if task["name"] == "regress" and activation:
        return task | {"activation": activation}
    if activation == "sigmoid":  # each class is scored by itself
        return task | {"name": "multilabel"}
    if activation != "none" and (task["name"], class_name) != ("classify", "Softmax"):
        unrun.report(f"the activation {declared:.100} of the cross-encoder in {folder}")
    return task


def config_values(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the activation in the config's two spellings, so that every release of sentence-transformers finds it."""
    task = checkpoint.task or {}
    activation = "sigmoid" if task.get("name") == "multilabel" else task.get("activation")
    if task.get("name") not in ("multilabel", "regress", "rerank") or activation not in _CLASSES:
        return {}
    return {_SECTION: {_KEY: _CLASSES[activation]}, _OLD_KEY: _CLASSES[activation]}


def _declared(values: Mapping[str, Any], folder: Path) -> str | None:
    """Return the path of the activation's class, from the first place where sentence-transformers would find one."""
    section = values.get(_SECTION)
    if not isinstance(section, dict):
        section = {}
    places = (
        read_optional_json(folder / MODEL_SETTINGS).get(_KEY),
        section.get(_KEY),
        values.get(_OLD_KEY),
    )
    return next((str(path) for path in places if path is not None), None)
