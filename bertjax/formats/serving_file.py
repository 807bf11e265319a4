"""`serving.json`: what bertjax knows of a model, and another framework's files have no place for."""

import dataclasses
from pathlib import Path
from typing import Any

from bertjax.base import settings
from bertjax.base.errors import BertjaxError, about
from bertjax.base.files import check_version, read_optional_json, write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import Pooling
from bertjax.formats import adapter_base, labels

NAME, VERSION = "serving.json", 1
_WITH_OWN_POOLING = ("hf", "torch")  # in sentence-transformers' files


def write(checkpoint: Checkpoint, folder: Path, format: str) -> None:
    values = {
        "version": VERSION,
        "format": format,
        "task": checkpoint.task,
        "pooling": checkpoint.pooling.stored(),
        "max_length": checkpoint.limit,
    }
    if format == "peft" and checkpoint.adapter:
        values["base_checksum"] = checkpoint.adapter.base_checksum
        values["base_key"] = adapter_base.remember(checkpoint.adapter.location)
    write_json(folder / NAME, values)


def is_needed(checkpoint: Checkpoint, format: str) -> bool:
    """Whether the format's own files would be read back as another task, or with another pooling."""
    loses_pooling = format not in _WITH_OWN_POOLING and checkpoint.pooling != Pooling()
    return loses_pooling or checkpoint.task not in (None, _as_config_says(checkpoint))


def read(folder: Path, format: str) -> dict[str, Any]:
    """Its values, if the folder has one that was written with a model of this format."""
    path = folder / NAME
    values = read_optional_json(path)
    if values.get("format") != format:
        return {}
    check_version(path, values.get("version"), VERSION)
    if not isinstance(values.get("task"), dict | None):
        raise BertjaxError(f"{path}: task must be an object")
    return values


def restore(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """The model that was read from this folder, with the task and the pooling that it was written with."""
    values = read(folder, checkpoint.format)
    if values.get("task"):
        checkpoint = dataclasses.replace(checkpoint, task=_reconciled(checkpoint, values["task"], folder / NAME))
    if values and checkpoint.format not in _WITH_OWN_POOLING:
        with about(folder / NAME):
            if not isinstance(values.get("pooling"), dict):
                raise BertjaxError("pooling must be an object")
            checkpoint = dataclasses.replace(checkpoint, pooling=settings.build(Pooling, values["pooling"]))
    return checkpoint


def _reconciled(checkpoint: Checkpoint, stored: dict[str, Any], path: Path) -> dict[str, Any] | None:
    """Another program may have changed the model since, and would leave this file as it was. The config then wins."""
    found = checkpoint.task or {}
    expected = _as_config_says(dataclasses.replace(checkpoint, task={"name": stored.get("name")})) or {}
    names = stored.get("labels", found.get("labels", ()))
    has_as_many = isinstance(names, list | tuple) and len(names) == len(found.get("labels", names))
    if found.get("name") != expected.get("name") or not has_as_many:
        notice(f"{path} is of an earlier model in this folder, so the task is the one that the config gives")
        return checkpoint.task
    if found.get("name") == stored.get("name"):
        return stored | found
    return stored | {key: value for key, value in found.items() if key in stored and key != "name"}


def _as_config_says(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return labels.read_task(checkpoint.tensors, labels.write_task(checkpoint))
