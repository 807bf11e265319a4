"""Training checkpoints through Orbax, and the record that says which run they belong to."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from bertjax.core import settings
from bertjax.core.errors import BertjaxError
from bertjax.core.files import check_version, read_json, write_json
from bertjax.core.model_config import ModelConfig
from bertjax.core.notices import notice
from bertjax.core.run_config import RunConfig
from bertjax.training.best import Best
from bertjax.training.step import State

VERSION = 1
_RECORD = "run.json"

# With any of these changed, a checkpoint would go on as some other run.
_IDENTITY = (
    *("task", "model", "data.fingerprint", "architecture.", "pretrain."),
    *("tag.", "span.overlap", "embed.", "faq.", "distill."),
    *("train.seed", "train.batch_size", "train.optimizer", "train.freeze_", "train.init", "train.best_by"),
)
# These may change on purpose, such as a lower rate after a divergence.
_RECIPE = (
    *("train.steps", "train.learning_rate", "train.layer_decay", "train.warmup", "train.decay"),
    *("train.weight_decay", "train.beta", "train.epsilon", "train.clip_norm", "train.patience"),
)


def describe_run(run: RunConfig, config: ModelConfig, fingerprint: str, steps: int) -> dict[str, Any]:
    values = settings.dotted(dataclasses.asdict(run) | {"architecture": dataclasses.asdict(config)})
    values |= {"data.fingerprint": fingerprint, "train.steps": steps, "train.best_by": run.train.best_metric}
    return json.loads(json.dumps({key: value for key, value in values.items() if key.startswith(_IDENTITY + _RECIPE)}))


@dataclasses.dataclass
class _KeepBest:
    step: Callable[[], int]

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step == self.step() for checkpoint in checkpoints]


class Checkpoints:
    def __init__(self, folder: Path, keep: int, description: Mapping[str, Any]) -> None:
        """Open `folder` for the run of this description. Another run's checkpoints are refused."""
        self.folder = folder
        if any(entry.name.isdecimal() for entry in folder.glob("*")):
            _check_same_run(folder, description)
        write_json(folder / _RECORD, {"version": VERSION, "run": description})
        self.best = Best()
        """As of the newest checkpoint. Its step is kept beyond the limit."""
        policies = ocp.checkpoint_managers
        policy = policies.AnyPreservationPolicy([policies.LatestN(keep), _KeepBest(lambda: self.best.step)])
        options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        if self.latest:
            self.best = Best(**self._manager.metadata(self.latest).custom_metadata or {})

    @property
    def latest(self) -> int:
        """The newest checkpoint's step, or 0."""
        return self._manager.latest_step() or 0

    def restore(self, step: int, like: State) -> State:
        """That step's state, sharded as `like` whatever devices saved it."""
        with _errors(f"cannot read {self.folder / str(step)}; delete it to go back to the checkpoint before"):
            self._manager.wait_until_finished()
            return State(**self._manager.restore(step, args=ocp.args.StandardRestore(like._asdict())))

    def save(self, step: int, state: State, best: Best) -> None:
        """Returns once the state is on the host. It is written in the background, and appears whole or not at all."""
        with _errors(f"cannot write a checkpoint to {self.folder}"):
            self.best, args = best, ocp.args.StandardSave(state._asdict())
            self._manager.save(step, args=args, force=True, custom_metadata=best._asdict())

    def close(self) -> None:
        with _errors(f"cannot write a checkpoint to {self.folder}"):
            self._manager.close()


@contextmanager
def _errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax passes on whatever its storage layers raise
        reason = str(error).strip().partition("\n")[0]
        raise BertjaxError(f"{message} ({reason:.200})") from error


def _check_same_run(folder: Path, description: Mapping[str, Any]) -> None:
    record = read_json(folder / _RECORD)
    check_version(folder / _RECORD, record.get("version"), VERSION)
    changes = {
        key: "the training data, or how it is tokenized" if key == "data.fingerprint" else f"{key} ({old!r} to {new!r})"
        for key, old in record.get("run", {}).items()
        if (new := description.get(key, old)) != old
    }
    if refused := [change for key, change in changes.items() if key.startswith(_IDENTITY)]:
        raise BertjaxError(
            f"cannot resume from {folder}, as these have changed: {'; '.join(refused)}. "
            "Choose another output, or delete that folder to start again"
        )
    if changes:
        notice(f"resuming with changes to {'; '.join(changes.values())}")
