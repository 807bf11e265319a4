"""A task, to and from what a model folder stores."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertjax.base import settings
from bertjax.core import registry
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import heads_in
from bertjax.tasks.base import Task
from bertjax.tasks.labels import name_classes

_ON_A_CLASSIFIER = "classify", "multilabel", "regress"


def restore_task(checkpoint: Checkpoint, kind: Any = None, given: Mapping[str, Any] | None = None) -> Task | None:
    """The checkpoint's task, or its heads read as another `kind`, with those of the `given` settings that it has.

    A stored task that is not registered gives None: opening a model never imports code.
    """
    stored, heads = dict(checkpoint.task or {}), dict(heads_in(checkpoint.params))
    name = str(stored.pop("name", None))
    own = registry.find_task(name) if name in registry.TASKS else None
    if (kind := kind or own) is None:
        return None
    if kind is not own:
        stored = {}
    fields = {field.name for field in dataclasses.fields(kind)}
    inherited = {"projection": heads.get("projection", 0)}
    if "labels" in (checkpoint.task or {}) and kind.name in _ON_A_CLASSIFIER and "classifier" in heads:
        inherited["labels"] = (checkpoint.task or {})["labels"]
    changes = {key: value for key, value in {**inherited, **(given or {})}.items() if key in fields}
    return settings.build(kind, stored | changes)


def choose_task(checkpoint: Checkpoint, run: RunConfig, overrides: Mapping[str, Any]) -> Task | None:
    """The model's own task, unless another is asked for, with any keys of the task's own section on top."""
    kind = registry.find_task(run.task) if run.task else None
    section = f"{kind.name if kind else (checkpoint.task or {}).get('name')}."
    given = {
        key.removeprefix(section): value for key, value in settings.dotted(overrides).items() if key.startswith(section)
    }
    task = restore_task(checkpoint, kind, given)
    if run.data.labels and (labels := getattr(task, "labels", ())):
        return restore_task(checkpoint, kind, given | {"labels": name_classes(labels, run.data)})
    return task


def store_task(task: Any) -> dict[str, Any] | None:
    return None if task is None else {"name": task.name, **dataclasses.asdict(task)}
