"""The progress bar, `metrics.jsonl` and TensorBoard scalars."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from bertjax.base import storage
from bertjax.base.files import file_errors, read_text, staged
from bertjax.base.notices import progress_bar, status

_METRICS = "metrics.jsonl"
_UPLOAD_SECONDS = 60


class Reporter:
    """As it is, it reports nothing: the part of every host but the leader."""

    last: Mapping[str, Any] = {}
    """The newest logged step's entry"""

    def advance(self) -> None: ...

    def log(self, step: int, scalars: Mapping[str, float], evaluation: Mapping[str, float] | None = None) -> None: ...

    def flush(self) -> None:
        """Before a checkpoint, so that the log is never behind one."""

    def close(self) -> None: ...


class FileReporter(Reporter):
    def __init__(self, output: Path, logged: int, steps: int) -> None:
        """Report steps after `logged`. What an earlier attempt logged beyond it is dropped, as it will be run again."""
        self._stack, self._output, self._flushed_at = contextlib.ExitStack(), output, time.monotonic()
        # An object in a bucket cannot be appended to, so the logs grow here and are uploaded now and then.
        self._local = self._stack.enter_context(storage.scratch_for(output)) if storage.is_remote(output) else output
        self._path = self._local / _METRICS
        lines = read_text(output / _METRICS).splitlines() if logged and (output / _METRICS).exists() else []
        kept = [entry for entry in map(_parse, lines) if entry and entry["step"] <= logged]
        with staged(self._path) as draft:
            draft.write_text("".join(json.dumps(entry) + "\n" for entry in kept))
        self.last = kept[-1] if kept else {}
        with file_errors("write", self._local / "tensorboard"):
            self._board = SummaryWriter(str(self._local / "tensorboard"), purge_step=logged + 1)
        layout = "{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}"
        self._bar = progress_bar(total=steps, initial=logged, bar_format=layout, disable=logged >= steps)

    def advance(self) -> None:
        self._bar.update()

    def log(self, step: int, scalars: Mapping[str, float], evaluation: Mapping[str, float] | None = None) -> None:
        self.last = {"step": step, **scalars, **({"eval": evaluation} if evaluation else {})}
        with file_errors("write", self._path), self._path.open("a") as file:
            file.write(json.dumps(self.last) + "\n")
        for group, values in ("train", scalars), ("eval", evaluation or {}):
            for name, value in values.items():
                self._board.add_scalar(f"{group}/{name}", value, step)
        speed = f"{scalars['tokens_per_second']:,.0f} real tokens/s"
        self._bar.set_postfix_str(f"loss {scalars['loss']:.4f}, {speed}", refresh=False)
        if evaluation and step < self._bar.total:
            status(f"step {step}: {summarize(evaluation)}")
        if time.monotonic() - self._flushed_at > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        with file_errors("write the logs to", self._output):
            self._board.flush()
            if self._local != self._output:
                storage.upload(self._local, self._output)
        self._flushed_at = time.monotonic()

    def close(self) -> None:
        with self._stack:
            self._bar.close()
            with file_errors("write the logs to", self._output):
                self._board.close()
                if self._local != self._output:
                    storage.upload(self._local, self._output)


def summarize(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:{',' if isinstance(value, int) else '.4f'}}" for name, value in values.items())


def _parse(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line)
    except ValueError:  # the last line of a killed run
        return None
