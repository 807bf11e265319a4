"""Whether prepared examples suit a run."""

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


def open_folders(run: RunConfig) -> tuple[ExampleFolder, ...]:
    paths = [path for name in run.data.train if (path := find_examples(name))]
    if paths and len(paths) < len(run.data.train):
        raise BertjaxError(f"data.train mixes {paths[0]} with files that are not prepared; prepare those too")
    if paths and run.data.eval_share:
        raise BertjaxError(f"data.eval_share cannot split {paths[0]}, which is prepared; set data.eval")
    folders = tuple(map(ExampleFolder.read, paths))
    for folder in folders:
        folder.check_is_whole()
    return folders


def max_length_of(folders: Sequence[ExampleFolder]) -> int | None:
    """Return the `data.max_length` that the folders were prepared with, if there are any."""
    return folders[0].settings.get("data.max_length") if folders else None


def task_of(folders: Sequence[ExampleFolder], kind: type[Task]) -> Task:
    path, fields = folders[0].path, dict(folders[0].task)
    if (name := fields.pop("name", None)) != kind.name:
        raise BertjaxError(f"{path} was prepared for task={name}, not for task={kind.name}")
    with about(path):
        return settings.build(kind, fields)


def tokenizing_settings(run: RunConfig, task: Task, featurizer: Featurizer, teacher: Model | None) -> dict[str, Any]:
    """Everything, but for the files, that decides the tokens and the targets."""
    own = task.tokenizing_settings(featurizer)
    if run.data.labels and f"{task.name}.labels" in own:
        own[f"{task.name}.labels"] = given_labels(run.data)
    found = {
        "task": task.name,
        **own,
        "tokenizer": vocabulary.identify(featurizer.tokenizer),
        "data.max_length": featurizer.max_length,
        "architecture.type_vocab_size": min(featurizer.config.type_vocab_size, 2),
        "distill.teacher": teacher and digest(*map(np.asarray, jax.tree.leaves(teacher.params))),
        "distill.copies": run.distill.copies,
    }
    return json.loads(json.dumps(found))


def check_settings(folders: Sequence[ExampleFolder], wanted: dict[str, Any]) -> None:
    for folder in folders:
        for key, value in wanted.items():
            if (found := folder.settings.get(key, False)) != value:
                remedy = "prepare each folder with one data.labels" if key.endswith(".labels") else "prepare it again"
                change = f"{key} {found!r:.80}, and this run has {value!r:.80}"
                raise BertjaxError(f"{folder.path} was prepared with {change}; {remedy}, or change the run")
