"""Opening prepared examples for a run, and checking that they suit it."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bertjax.base import settings
from bertjax.base.errors import BertjaxError, about
from bertjax.core.run_config import RunConfig
from bertjax.core.task import Featurizer
from bertjax.data import vocabulary
from bertjax.data.example_shards import ExampleFolder, find_examples
from bertjax.data.ragged import digest
from bertjax.inference.model import Model
from bertjax.tasks.base import Task
from bertjax.tasks.labels import given_labels


def open_folders(config: RunConfig) -> tuple[ExampleFolder, ...]:
    """Open the folders of prepared examples in `data.train`, which has either only those or none."""
    paths = [path for path in map(find_examples, config.data.train) if path]
    if paths and len(paths) < len(config.data.train):
        raise BertjaxError(f"data.train mixes {paths[0]} with files that are not prepared; prepare those too")
    if paths and config.data.eval_share:
        raise BertjaxError(f"data.eval_share cannot split {paths[0]}, which is prepared; set data.eval")
    return tuple(map(ExampleFolder.read, paths))


def max_length_of(folders: Sequence[ExampleFolder]) -> int | None:
    """Return the `data.max_length` that the folders were prepared with, if there are any."""
    return folders[0].settings.get("data.max_length") if folders else None


def task_of(folders: Sequence[ExampleFolder], task_class: type[Task]) -> Task:
    """Return the task as it was when the first folder was prepared, with its labels."""
    path = folders[0].path
    fields = dict(folders[0].task)
    name = fields.pop("name", None)
    if name != task_class.name:
        raise BertjaxError(f"{path} was prepared for task={name}, not for task={task_class.name}")
    with about(path):
        return settings.build(task_class, fields)


def tokenizing_settings(config: RunConfig, task: Task, featurizer: Featurizer, teacher: Model | None) -> dict[str, Any]:
    """Return all that decides the tokens and the targets, but for the files, as it will read back from JSON."""
    task_settings = task.tokenizing_settings(featurizer)
    if config.data.labels and f"{task.name}.labels" in task_settings:
        task_settings[f"{task.name}.labels"] = given_labels(config.data)
    teacher_digest = None
    if teacher:
        teacher_digest = digest(*map(np.asarray, jax.tree.leaves(teacher.params)))
    values = {
        "task": task.name,
        **task_settings,
        "tokenizer": vocabulary.identify(featurizer.tokenizer),
        "data.max_length": featurizer.max_length,
        "architecture.type_vocab_size": min(featurizer.config.type_vocab_size, 2),
        "distill.teacher": teacher_digest,
        "distill.copies": config.distill.copies,
    }
    return json.loads(json.dumps(values))


def check_settings(folders: Sequence[ExampleFolder], wanted: dict[str, Any]) -> None:
    """Refuse a folder whose examples were made otherwise than this run would make them."""
    for folder in folders:
        for key, value in wanted.items():
            stored = folder.settings.get(key, False)
            if stored == value:
                continue
            remedy = "prepare each folder with one data.labels" if key.endswith(".labels") else "prepare it again"
            change = f"{key} {stored!r:.80}, and this run has {value!r:.80}"
            raise BertjaxError(f"{folder.path} was prepared with {change}; {remedy}, or change the run")
