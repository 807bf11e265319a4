"""The progress bar, `metrics.jsonl` and TensorBoard scalars."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter
from tqdm.auto import tqdm

from bertjax.core.files import file_errors, read_text, staged
from bertjax.core.notices import status


class Reporter:
    def __init__(self, output: Path, start: int, steps: int) -> None:
        """Report steps after `start`. What an earlier attempt logged beyond it is dropped, as it will be run again."""
        self._path = output / "metrics.jsonl"
        self.last: dict[str, Any] = {}
        """The newest logged step's entry"""
        lines = read_text(self._path).splitlines() if start and self._path.exists() else []
        kept = [entry for entry in map(_parse, lines) if entry and entry["step"] <= start]
        with staged(self._path) as draft:
            draft.write_text("".join(json.dumps(entry) + "\n" for entry in kept))
        self.last = kept[-1] if kept else {}
        self._board = SummaryWriter(str(output / "tensorboard"), purge_step=start + 1)
        # A log file gets a line now and then, not ten a second.
        interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15
        layout = "{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}"
        self._bar = tqdm(
            total=steps, initial=start, bar_format=layout, mininterval=interval, maxinterval=60, disable=start >= steps
        )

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

    def close(self) -> None:
        self._bar.close()
        self._board.close()


def summarize(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:{',' if isinstance(value, int) else '.4f'}}" for name, value in values.items())


def _parse(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line)
    except ValueError:  # the last line of a killed run
        return None
