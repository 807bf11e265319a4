"""`run.json`: which run a folder's checkpoints belong to, and which of them it wrote itself."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bertjax.base import settings
from bertjax.base.errors import BertjaxError
from bertjax.base.files import read_optional_json, write_json
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.keys import effects_of
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig, read_run_config
from bertjax.formats.training_checkpoint import RECORD, VERSION, read_record, upgrade

TRAIN_FINGERPRINT = "data.fingerprint"
EVAL_FINGERPRINT = "data.fingerprint_of_eval"
CORPUS_FINGERPRINT = "data.fingerprint_of_corpus"
DATA_FINGERPRINTS = (TRAIN_FINGERPRINT, EVAL_FINGERPRINT, CORPUS_FINGERPRINT)
"""The entries of a description that depend on the pipeline as well as on the files."""
UPDATE_RULE = "train.update_rule"
"""The one entry that is no config key and yet belongs to the recipe."""
STEPS_FROM_EPOCHS = "train.steps_from_epochs"

_IN_WORDS = {
    "train.optimizer_state": "the optimizer that was passed in",
    UPDATE_RULE: "the settings of the optimizer that was passed in",
    "model.fingerprint": "the weights that the run starts or learns from",
    TRAIN_FINGERPRINT: "the training data, or how it is tokenized",
    "data.fingerprint_of_labels": "the names of the labels",
    CORPUS_FINGERPRINT: "the corpus that the best model is chosen by",
    EVAL_FINGERPRINT: "the evaluation data that the best model is chosen by",
}


def describe_run(
    config: RunConfig, architecture: ModelConfig, steps: int, train_fingerprint: str, eval_fingerprint: str | None
) -> dict[str, Any]:
    """Return the keys that decide a run's result, with the values that they came to, and its data's fingerprints."""
    values = {key: value for key, value in config.dotted().items() if effects_of(config, key).on_resume != "free"}
    values |= settings.dotted({"architecture": dataclasses.asdict(architecture)})
    values["architecture.vocab_size"] = config.architecture.vocab_size or architecture.vocab_size
    values[TRAIN_FINGERPRINT] = train_fingerprint
    values["train.steps"] = steps
    if config.train.steps is None:
        values[STEPS_FROM_EPOCHS] = True
    values["train.best_by"] = config.train.best_metric
    if config.train.best_metric:
        values[EVAL_FINGERPRINT] = eval_fingerprint
        values["train.eval_every"] = config.train.eval_every
    return json.loads(json.dumps(values, default=repr))


def changes_between(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Return each change in words, by its key. A key that either description lacks has not changed."""
    changes = {}
    for key, old in earlier.items():
        new = now.get(key, old)
        if new != old:
            changes[key] = _IN_WORDS.get(key.partition(" ")[0], f"{key} ({old!r} to {new!r})")
    return changes


def written_steps(folder: Path) -> set[int]:
    """Return the steps that the folder's run wrote, whichever run that is. A damaged record vouches for none."""
    try:
        record = read_optional_json(folder / RECORD)
    except BertjaxError:
        return set()
    return set(upgrade({"version": VERSION} | record, folder / RECORD).get("written", []))


def refusal(problem: str, changes: Iterable[str]) -> BertjaxError:
    """Return the error for a run that may not go on from a folder's checkpoints."""
    remedy = "Choose another output, or set overwrite=true to start afresh"
    return BertjaxError(f"{problem}: {'; '.join(changes)}. {remedy}")


class RunRecord:
    """The record of the run that a folder of checkpoints belongs to."""

    def __init__(
        self, folder: Path, description: Mapping[str, Any], has_checkpoints: bool, model: Checkpoint | None = None
    ) -> None:
        """Open the record for the run of this description, which starts from `model`, and refuse another run's."""
        self._path = folder / RECORD
        earlier = {}
        if self._path.exists():
            earlier = read_record(folder, model)
        elif has_checkpoints:
            raise BertjaxError(f"{folder} has checkpoints and no {RECORD}; copy that file too, or set overwrite=true")

        self.written = set(earlier.get("written", []))
        self.description = description
        self.pipeline_change: str | None = None
        """How today's pipeline differs from the one that took the recorded fingerprints, if it does."""
        if has_checkpoints:
            # A later recipe goes into the checkpoints that it makes, as it may yet diverge or be refused.
            self.description = earlier.get("run", description)
            self.pipeline_change = earlier.get("pipeline_change")
            self._check_is_same_run(description)

    def set_written(self, steps: set[int]) -> None:
        """Record the run's steps. Each is entered before its first byte is written, and no other is ever deleted."""
        record = {"run": self.description, "pipeline_change": self.pipeline_change, "written": sorted(steps)}
        write_json(self._path, {"version": VERSION, **record})
        self.written = steps

    def _check_is_same_run(self, description: Mapping[str, Any]) -> None:
        changes = changes_between(self.description, description)
        if description.get("train.best_by") is None:  # the last model is always there to keep
            changes.pop("train.best_by", None)
        if self.pipeline_change:  # these are compared with the newest checkpoint's, which may be of today's pipeline
            changes = {key: change for key, change in changes.items() if key not in DATA_FINGERPRINTS}
        config = read_run_config()
        refused = [
            change
            for key, change in changes.items()
            if effects_of(config, key).on_resume == "fixed" and not key.startswith(UPDATE_RULE)
        ]
        if refused:
            raise refusal("cannot resume, as these have changed", refused)
