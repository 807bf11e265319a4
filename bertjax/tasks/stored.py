"""A task, to and from what a model folder stores."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from bertjax.base import settings
from bertjax.base.errors import BertjaxError
from bertjax.core import registry
from bertjax.core.checkpoint import LATER_TASK_FIELDS, Checkpoint
from bertjax.core.data_config import DataConfig
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import heads_in
from bertjax.tasks.base import Task
from bertjax.tasks.labels import name_classes

ON_A_CLASSIFIER = "classify", "multilabel", "regress", "rerank"
_SCORING = "regress", "rerank"
_REMEMBERED = "text", "text_pair", "label", "max_length", "long_texts"


def restore_task(checkpoint: Checkpoint, kind: Any = None, given: Mapping[str, Any] | None = None) -> Task | None:
    """The checkpoint's task, or its heads read as another `kind`, with those of the `given` settings that it has.

    A stored task that is not registered gives None: opening a model never imports code.
    """
    stored = {key: value for key, value in (checkpoint.task or {}).items() if not key.startswith("data.")}
    heads = dict(heads_in(checkpoint.params))
    name = str(stored.pop("name", None))
    own = registry.find_task(name) if name in registry.TASKS else None
    if own and name in registry.REPLACEABLE and stored.keys() - {field.name for field in dataclasses.fields(own)}:
        own = None  # a user's task of the same name
    if (kind := kind or own) is None:
        return None
    if kind is not own:
        stored = {}
    fields = {field.name for field in dataclasses.fields(kind)}
    inherited = {"projection": heads.get("projection", 0)}
    if "labels" in (checkpoint.task or {}) and kind.name in ON_A_CLASSIFIER and "classifier" in heads:
        inherited["labels"] = (checkpoint.task or {})["labels"]
        inherited["alphabetical"] = (checkpoint.task or {}).get("alphabetical", False)
    if name in _SCORING and kind.name in _SCORING and (activation := (checkpoint.task or {}).get("activation")):
        inherited["activation"] = activation
    changes = {key: value for key, value in {**inherited, **(given or {})}.items() if key in fields}
    return settings.build(kind, stored | changes)


def choose_task(checkpoint: Checkpoint, run: RunConfig, overrides: Mapping[str, Any]) -> Task | None:
    """The model's own task, unless another is asked for, with any keys of the task's own section on top."""
    kind = registry.find_task(run.task) if run.task else None
    section = f"{kind.name if kind else (checkpoint.task or {}).get('name')}."
    given = {
        key.removeprefix(section): value for key, value in settings.dotted(overrides).items() if key.startswith(section)
    }
    if section == "multilabel." and "threshold" in given:  # it takes the place of tuned ones
        given = {"thresholds": ()} | given
    task = restore_task(checkpoint, kind, given)
    if run.data.labels and (labels := getattr(task, "labels", ())):
        return restore_task(checkpoint, kind, given | {"labels": name_classes(labels, run.data)})
    return task


def keys_of(task: Task | None) -> set[str]:
    """The config keys that `choose_task` honours."""
    if task is None:
        return {"task"}
    own = {f"{task.name}.{field.name}" for field in dataclasses.fields(task)}
    return {"task", *(own if task.name in registry.BUILT_IN else [task.name])} | (
        {"data.labels"} if getattr(task, "labels", ()) else set()
    )


def store_task(task: Any, data_keys: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
    if task is None:
        return None
    later = LATER_TASK_FIELDS.get(task.name, ())
    fields = {key: value for key, value in dataclasses.asdict(task).items() if value or key not in later}
    return {"name": task.name, **fields, **settings.dotted({"data": data_keys or {}})}


def restore_data_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `[data]` keys that were stored with the task."""
    stored = checkpoint.task or {}
    values = {key: stored[f"data.{key}"] for key in _REMEMBERED if stored.get(f"data.{key}") is not None}
    data = settings.build(DataConfig, values)
    return {key: getattr(data, key) for key in values}


def check_storable(task: Task) -> None:
    """So that no training is spent on a model that could not be saved, or would not load as it was."""
    try:
        hash(task)
        fields = json.loads(json.dumps(dataclasses.asdict(task)))
        if dataclasses.asdict(again := settings.build(type(task), fields)) != dataclasses.asdict(task):
            raise BertjaxError(f"it would come back as {again!r:.200}")
    except (TypeError, ValueError, NameError, BertjaxError) as error:
        raise BertjaxError(
            f"the task {task.name!r} cannot be saved with a model: {error}. "
            "Its fields must hold text, numbers, booleans, None or tuples of them, as their annotations say"
        ) from None
