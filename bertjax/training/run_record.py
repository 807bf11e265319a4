"""`run.json`: which run a folder's checkpoints belong to, and which of them it wrote itself."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bertjax.base import settings
from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_version, read_json, read_optional_json, write_json
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig

VERSION = 3
NAME = "run.json"

# With any of these changed, a checkpoint would go on as some other run.
_IDENTITY = (
    *("task", "model", "data.fingerprint", "data.max_length", "architecture.", "pretrain.", "corpus."),
    *("tokenizer.lowercase", "tokenizer.strip_accents", "tag.", "span.overlap", "embed.", "faq.", "distill."),
    *("train.seed", "train.batch_size", "train.optimizer", "train.freeze_", "train.init", "train.best_by"),
    *("train.moments", "lora.rank", "lora.alpha", "lora.targets"),
    *("train.batch_by_source", "train.keep_layers"),
)
# These leave the result as it is, or are covered by a fingerprint or the steps. Every other key is the recipe: it may
# change while steps are left, as for a lower rate after a divergence.
_IMMATERIAL = (
    *(
        "output",
        "overwrite",
        "cluster.",
        "data.",
        "tokenizer.source",
        "tokenizer.add_tokens",
        "multilabel.tune_thresholds",
        "train.epochs",
        "train.parallel",
        "train.overlap",
        "train.shard",
    ),
    *("train.log_every", "train.eval_every", "train.checkpoint_every", "train.keep_checkpoints", "train.dropout"),
    *("compute.attention", "compute.remat", "compute.scan", "compute.device", "compute.tokens_per_call"),
)
_BEFORE_THEY_EXISTED = {"train.moments": "float32", "lora.rank": 0, "embed.matryoshka": [], "embed.symmetric": False}
_BEFORE_THEY_EXISTED |= {"train.batch_by_source": False, "train.keep_layers": []}
_IN_WORDS = {
    "train.optimizer_state": "the optimizer that was passed in",
    "train.update_rule": "the settings of the optimizer that was passed in",
    "model.fingerprint": "the weights that the run starts or learns from",
    "data.fingerprint": "the training data, or how it is tokenized",
    "data.fingerprint_of_labels": "the names of the labels",
    "data.fingerprint_of_corpus": "the corpus that the best model is chosen by",
    "data.fingerprint_of_eval": "the evaluation data that the best model is chosen by",
}


def describe_run(
    run: RunConfig, config: ModelConfig, steps: int, training_data: str, evaluation_data: str | None
) -> dict[str, Any]:
    """The data are given by their fingerprints."""
    values = {key: value for key, value in run.dotted().items() if not key.startswith(_IMMATERIAL)}
    values |= settings.dotted({"architecture": dataclasses.asdict(config)})
    values |= {"data.fingerprint": training_data, "data.max_length": run.data.max_length, "data.pack": run.data.pack}
    values |= {"train.steps": steps, "train.best_by": run.train.best_metric}
    if run.train.best_metric:
        values |= {"data.fingerprint_of_eval": evaluation_data, "train.eval_every": run.train.eval_every}
    values["architecture.vocab_size"] = run.architecture.vocab_size or config.vocab_size
    return json.loads(json.dumps(values, default=repr))


def changes_between(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """In words, by key. A key that either side lacks has not changed."""
    return {
        key: _IN_WORDS.get(key.partition(" ")[0], f"{key} ({old!r} to {new!r})")
        for key, old in earlier.items()
        if (new := now.get(key, old)) != old
    }


def written_steps(folder: Path) -> set[int]:
    """Of the run that is recorded there, whichever it is. A damaged record vouches for none."""
    try:
        record = read_optional_json(folder / NAME)
    except BertjaxError:
        return set()
    check_version(folder / NAME, record.get("version", VERSION), VERSION)
    return set(record.get("written", []))


def refusal(problem: str, changes: Iterable[str]) -> BertjaxError:
    remedy = "Choose another output, or set overwrite=true to start afresh"
    return BertjaxError(f"{problem}: {'; '.join(changes)}. {remedy}")


class RunRecord:
    def __init__(self, folder: Path, description: Mapping[str, Any], has_checkpoints: bool) -> None:
        """Another run's checkpoints are refused."""
        self._path, self.description = folder / NAME, description
        if has_checkpoints and not self._path.exists():
            raise BertjaxError(f"{folder} has checkpoints and no {NAME}; copy that file too, or set overwrite=true")
        earlier: dict[str, Any] = read_json(self._path) if self._path.exists() else {"version": VERSION}
        check_version(self._path, earlier.get("version"), VERSION)
        if has_checkpoints:
            changes = changes_between(_BEFORE_THEY_EXISTED | earlier.get("run", {}), description)
            if description.get("train.best_by") is None:  # the last model is always there to keep
                changes.pop("train.best_by", None)
            if refused := [change for key, change in changes.items() if key.startswith(_IDENTITY)]:
                raise refusal("cannot resume, as these have changed", refused)
            # A later recipe goes into the checkpoints that it makes, as it may yet diverge or be refused.
            self.description = earlier.get("run", description)
        self.written = set(earlier.get("written", []))

    def set_written(self, steps: set[int]) -> None:
        """A step is entered before its first byte is written. No other is ever deleted."""
        write_json(self._path, {"version": VERSION, "run": self.description, "written": sorted(steps)})
        self.written = steps
