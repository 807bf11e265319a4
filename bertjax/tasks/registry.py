"""Tasks by name, and to and from what a model folder stores."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertjax.core import settings
from bertjax.core.errors import BertjaxError, suggest
from bertjax.core.task import Task
from bertjax.tasks.classify import Classify
from bertjax.tasks.pretrain import Pretrain

TASKS: dict[str, type[Task]] = {"classify": Classify, "pretrain": Pretrain}
# Checkpoints bring heads for these tasks. They give logits and are saved again, but are not trained or decoded.
LOGITS_ONLY = ("choice", "multilabel", "regress", "span", "tag")


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise BertjaxError(f"unknown task {name!r}; {suggest(name, TASKS)}")
    return TASKS[name]


def restore_task(stored: Mapping[str, Any] | None) -> Task | None:
    if stored is None or stored.get("name") in LOGITS_ONLY:
        return None
    fields = dict(stored)
    return settings.build(find_task(str(fields.pop("name", None))), fields)


def store_task(task: Any) -> dict[str, Any] | None:
    return None if task is None else {"name": task.name, **dataclasses.asdict(task)}
