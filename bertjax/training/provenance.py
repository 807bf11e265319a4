"""How a model was trained, as its card will tell strangers: so files have their names, and no paths."""

import json
import math
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from bertjax.core.data_config import Listed
from bertjax.core.privacy import without_paths
from bertjax.training.start import Start

_FILES = "train", "eval", "corpus", "queries"
_ALWAYS = "optimizer", "batch_size", "learning_rate", "warmup", "decay", "weight_decay", "seed"
_NEVER = (
    *("model", "output", "cluster.", "compute.device", "tokenizer.source", "tokenizer.add_tokens", "train.epochs"),
    *("train.log_every", "train.checkpoint_every", "train.keep_checkpoints", "overwrite"),
)


def describe(start: Start, results: Mapping[str, Any]) -> dict[str, Any]:
    run = start.config
    keys = {*run.given, *(f"train.{key}" for key in _ALWAYS)} - {f"data.{key}" for key in _FILES}
    settings = {key: value for key, value in run.dotted().items() if key in keys and not key.startswith(_NEVER)}
    settings |= {"train.steps": results["train"]["steps"], "data.max_length": start.featurizer.max_length}
    settings |= {"distill.teacher": _name(run.distill.teacher)} if run.distill.teacher else {}
    found = {
        "base_model": start.checkpoint.provenance.get("base_model"),
        "data": {key: list(map(_name, files)) for key in _FILES if (files := getattr(run.data, key))},
        "settings": dict(sorted(settings.items())),
        "metrics": {name: value for name, value in results["eval"].items() if math.isfinite(value)},
    }
    if overlap := results.get("overlap"):
        scores = {name: value for name, value in overlap["eval_without_them"].items() if math.isfinite(value)}
        found["overlap"] = overlap | {"eval_without_them": scores}
    return json.loads(json.dumps(without_paths(found), default=repr))


def _name(source: str | Listed) -> str:
    return "examples given in Python" if isinstance(source, Listed) else PurePosixPath(source).name
