"""Tasks by name, and to and from what a model folder stores."""

import dataclasses
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from bertjax.base import settings
from bertjax.base.errors import BertjaxError, suggest
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import heads_in
from bertjax.core.task import Task
from bertjax.faq.task import Faq
from bertjax.pretraining.task import Pretrain
from bertjax.tasks.choice import Choice
from bertjax.tasks.classify import Classify
from bertjax.tasks.embed import Embed
from bertjax.tasks.labels import name_classes
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.regress import Regress
from bertjax.tasks.span import Span
from bertjax.tasks.tag import Tag

Kind = TypeVar("Kind", bound=type)

_BUILT_IN: tuple[type[Task], ...] = Pretrain, Classify, Multilabel, Regress, Choice, Tag, Span, Embed, Faq
_ON_A_CLASSIFIER = Classify, Multilabel, Regress
TASKS = {kind.name: kind for kind in _BUILT_IN}


def register_task(kind: Kind) -> Kind:
    """A class decorator that makes a subclass of `bertjax.Task` known by its `name`, to configs and saved models."""
    name = getattr(kind, "name", None)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(name, str)):
        raise BertjaxError(f"{kind!r} is not a task: it must be a subclass of bertjax.Task with a name")
    if TASKS.get(name, kind) is not kind and TASKS[name] in _BUILT_IN:
        raise BertjaxError(f"{name!r} is a task of bertjax's own; give {kind.__name__} another name")
    try:
        hash(kind())
    except TypeError as error:
        raise BertjaxError(
            f"{kind.__name__} must be whole and frozen, with a default for each field: {error}"
        ) from None
    TASKS[name] = kind  # type: ignore[assignment]
    return kind


def find_task(name: str) -> type[Task]:
    """By a config's `task`: a name, or `module:Class`, which is looked for in the working directory too."""
    if ":" in name:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            return register_task(pkgutil.resolve_name(name))
        except (ImportError, AttributeError, ValueError) as error:
            raise BertjaxError(f"cannot import the task {name!r}: {error}") from None
    if name not in TASKS:
        raise BertjaxError(f"unknown task {name!r}; {suggest(name, TASKS)}")
    return TASKS[name]


def restore_task(checkpoint: Checkpoint, kind: Any = None, given: Mapping[str, Any] | None = None) -> Task | None:
    """The checkpoint's task, or its heads read as another `kind`, with those of the `given` settings that it has.

    A stored task that is not registered gives None: opening a model never imports code.
    """
    stored, heads = dict(checkpoint.task or {}), dict(heads_in(checkpoint.params))
    own = TASKS.get(str(stored.pop("name", None)))
    if (kind := kind or own) is None:
        return None
    if kind is not own:
        stored = {}
    fields = {field.name for field in dataclasses.fields(kind)}
    inherited = {"projection": heads.get("projection", 0)}
    if "labels" in (checkpoint.task or {}) and kind in _ON_A_CLASSIFIER and "classifier" in heads:
        inherited["labels"] = (checkpoint.task or {})["labels"]
    changes = {key: value for key, value in {**inherited, **(given or {})}.items() if key in fields}
    return settings.build(kind, stored | changes)


def choose_task(checkpoint: Checkpoint, run: RunConfig, overrides: Mapping[str, Any]) -> Task | None:
    """The model's own task, unless another is asked for, with any keys of the task's own section on top."""
    kind = find_task(run.task) if run.task else None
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
