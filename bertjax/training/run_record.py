"""`run.json`: which run a folder's checkpoints belong to, and which of them it wrote itself."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.base import settings
from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_version, read_json, write_json
from bertjax.base.notices import notice
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig

VERSION = 3
NAME = "run.json"

# With any of these changed, a checkpoint would go on as some other run.
_IDENTITY = (
    *("task", "model", "data.fingerprint", "data.max_length", "architecture.", "pretrain.", "corpus."),
    *("tokenizer.lowercase", "tokenizer.strip_accents", "tag.", "span.overlap", "embed.", "faq.", "distill."),
    *("train.seed", "train.batch_size", "train.optimizer", "train.freeze_", "train.init", "train.best_by"),
)
# These may change on purpose, such as a lower rate after a divergence.
_RECIPE = (
    *("train.steps", "train.learning_rate", "train.layer_decay", "train.warmup", "train.decay"),
    *("train.weight_decay", "train.beta", "train.epsilon", "train.clip_norm", "train.patience"),
)
_IN_WORDS = {
    "train.optimizer_state": "the optimizer that was passed in",
    "data.fingerprint": "the training data, or how it is tokenized",
    "data.fingerprint_of_eval": "the evaluation data that the best model is chosen by",
}


def describe_run(
    run: RunConfig, config: ModelConfig, steps: int, training_data: str, evaluation_data: str | None
) -> dict[str, Any]:
    """The data are given by their fingerprints."""
    values = run.dotted() | settings.dotted({"architecture": dataclasses.asdict(config)})
    values |= {"data.fingerprint": training_data, "train.steps": steps, "train.best_by": run.train.best_metric}
    values |= {"data.fingerprint_of_eval": evaluation_data} if run.train.best_metric else {}
    values["architecture.vocab_size"] = run.architecture.vocab_size or config.vocab_size
    return json.loads(json.dumps({key: value for key, value in values.items() if key.startswith(_IDENTITY + _RECIPE)}))


class RunRecord:
    def __init__(self, folder: Path, description: Mapping[str, Any], has_checkpoints: bool) -> None:
        """Another run's checkpoints are refused."""
        self._path, self._description = folder / NAME, description
        if has_checkpoints and not self._path.exists():
            raise BertjaxError(f"{folder} has checkpoints and no {NAME}; copy that file too, or choose another output")
        earlier: dict[str, Any] = read_json(self._path) if self._path.exists() else {"version": VERSION}
        check_version(self._path, earlier.get("version"), VERSION)
        if has_checkpoints:
            self._compare(earlier.get("run", {}))
        self.written = set(earlier.get("written", []))

    def set_written(self, steps: set[int]) -> None:
        """A step is entered before its first byte is written. No other is ever deleted."""
        write_json(self._path, {"version": VERSION, "run": self._description, "written": sorted(steps)})
        self.written = steps

    def _compare(self, earlier: Mapping[str, Any]) -> None:
        changes = {
            key: _IN_WORDS.get(key, f"{key} ({old!r} to {new!r})")
            for key, old in earlier.items()
            if (new := self._description.get(key, old)) != old
        }
        if refused := [change for key, change in changes.items() if key.startswith(_IDENTITY)]:
            raise BertjaxError(
                f"cannot resume from {self._path.parent}, as these have changed: {'; '.join(refused)}. "
                "Choose another output, or delete that folder to start again"
            )
        if changes:
            notice(f"resuming with changes to {'; '.join(changes.values())}")
