"""How a model was trained, as its card will tell strangers: so files have their names, and no paths."""

import json
import math
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from bertjax.core.data_config import Listed
from bertjax.core.keys import effects_of
from bertjax.core.privacy import without_paths
from bertjax.training.start import Start


def describe(start: Start, results: Mapping[str, Any]) -> dict[str, Any]:
    """Return the provenance of the model that a run with these results has trained."""
    config = start.config
    data = {}
    settings = {}
    for key, value in config.dotted().items():
        on_card = effects_of(config, key).on_card
        if on_card == "as_files" and value:
            role = key.removeprefix("data.")
            data[role] = [_name(source) for source in getattr(config.data, role)]
        elif on_card == "always" or (on_card == "if_set" and key in config.given):
            settings[key] = value
    settings["train.steps"] = results["train"]["steps"]
    settings["data.max_length"] = start.featurizer.max_length
    if config.distill.teacher:
        settings["distill.teacher"] = _name(config.distill.teacher)

    provenance = {
        "base_model": start.checkpoint.provenance.get("base_model"),
        "data": data,
        "settings": dict(sorted(settings.items())),
        "metrics": _finite(results["eval"]),
    }
    overlap = results.get("overlap")
    if overlap:
        provenance["overlap"] = overlap | {"eval_without_them": _finite(overlap["eval_without_them"])}
    return json.loads(json.dumps(without_paths(provenance), default=repr))


def _finite(scores: Mapping[str, float]) -> dict[str, float]:
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def _name(source: str | Listed) -> str:
    if isinstance(source, Listed):
        return "examples given in Python"
    return PurePosixPath(source).name
