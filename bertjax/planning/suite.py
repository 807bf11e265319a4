"""What `bertjax bench --suite` does: a fixed set of timings, each of which may fail without losing the others.

All hosts decide from the slowest one's clock and any one's failure, so they go through the same steps.
"""

import functools
import gc
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh

from bertjax.base.notices import status
from bertjax.core.run_config import RunConfig, read_run_config
from bertjax.parallel import hosts
from bertjax.parallel.mesh import describe, first_device
from bertjax.planning import checks, choices
from bertjax.planning.bench import mesh_for
from bertjax.planning.chips import chip_of
from bertjax.planning.doctor import attempt, combined
from bertjax.planning.suite_timers import ForwardTimer, TrainingTimer
from bertjax.planning.suite_workloads import WORKLOADS, Workload
from bertjax.planning.trials import NO_TIME, PassedOver, on_all_hosts

_TRAIN_KEYS = ("sharding", "shards", "overlap")
_SECONDS_A_TIMING = 3
_SECONDS_AN_ESTIMATE = 30  # allowed for, as each kernel is compiled again by itself
_CORES_A_COMPILATION = 4
_MOST_COMPILATIONS = 5
_REPORTED = ("kernels", "steps", "step_ms", "tokens_per_second", "tflops_per_device", "mfu")


def run_suite(run: RunConfig, steps: int, time_limit: float) -> dict[str, Any]:
    """Of `run`, only the settings for the hardware count."""
    with mesh_for(run) as mesh:
        hosts.check_same({**settings_of(run), "--steps": steps, "--time-limit": time_limit})
        return Suite(run, mesh, steps, time_limit).measure()


def settings_of(run: RunConfig) -> dict[str, Any]:
    """The keys that the suite takes from the user, where they are not the defaults."""
    defaults = RunConfig().dotted()
    keys = [key for key in defaults if key.startswith("compute.") or key.removeprefix("train.") in _TRAIN_KEYS]
    return {key: value for key in keys if (value := run.dotted()[key]) != defaults[key]}


@dataclass
class _Cell:
    """One workload with one setting of `compute.attention`."""

    workload: Workload
    attention: str
    timer: TrainingTimer | ForwardTimer | None = None
    figures: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(_REPORTED) | {"problem": NO_TIME})
    estimate: dict[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.workload.title}, rows of {self.workload.length}, compute.attention={self.attention}"


@dataclass
class Suite:
    run: RunConfig
    mesh: Mesh
    steps: int
    """At most. Slow steps lower it."""
    time_limit: float
    clock: Callable[[], float] = time.monotonic

    def measure(self) -> dict[str, Any]:
        """What matters most comes first: our own kernels, then XLA's attention, and last the compiler's estimates."""
        self._began = self.clock()
        self._longest = 0.0
        is_small = first_device(self.mesh).platform == "cpu"
        found = [_check("versions", checks.versions), _check("kernels", checks.kernels)]

        own = [_Cell(one.small() if is_small else one, self.run.compute.attention) for one in WORKLOADS]
        self._time_all(own)
        plain = [cell if cell.figures["kernels"] == ["xla"] else _Cell(cell.workload, "xla") for cell in own]
        self._time_all([cell for cell in plain if cell.figures["problem"] == NO_TIME])
        for cell in own:
            self._estimate(cell)

        has_failed = any(cell.figures["problem"] not in (None, NO_TIME) for cell in own)
        return {
            "ok": all(one["ok"] for one in found) and not has_failed,
            "devices": describe(self.mesh),
            "device_count": self.mesh.size,
            "small": is_small,
            "settings": settings_of(self.run),
            "checks": found,
            "rows": [self._row(*cells) for cells in zip(own, plain, strict=True)],
            "seconds": self._elapsed(),
        }

    def _time_all(self, cells: Sequence[_Cell]) -> None:
        """Most of the time goes into compiling, so a few cells compile side by side, and are then timed in turn."""
        cores = min(hosts.exchange("counting cores", os.cpu_count() or 1))
        at_once = min(max(cores // _CORES_A_COMPILATION, 1), _MOST_COMPILATIONS)
        for start in range(0, len(cells), at_once):
            began = self._elapsed()
            if began + self._longest > self.time_limit:
                return
            group = [cell for cell in cells[start : start + at_once] if self._attempt(cell, self._prepare)]
            with ThreadPoolExecutor(at_once, "bertjax-compile") as compiler:
                for cell in group:
                    assert cell.timer
                    compiler.submit(cell.timer.compile)  # an error comes again when the cell is timed
            for cell in group:
                self._attempt(cell, self._time)
            self._longest = max(self._longest, self._elapsed() - began)

    def _attempt(self, cell: _Cell, work: Callable[[_Cell], None]) -> bool:
        try:
            work(cell)
        except PassedOver as reason:
            cell.figures["problem"] = str(reason)
            status(f"{cell}: {reason}")
            return False
        finally:
            gc.collect()  # a step that failed may still hold its state
        return True

    def _prepare(self, cell: _Cell) -> None:
        def make_timer() -> None:
            run = read_run_config(cell.workload.config(self.mesh.size))
            run = choices.with_keys(run, settings_of(self.run) | {"compute.attention": cell.attention})
            cell.timer = (TrainingTimer if cell.workload.trains else ForwardTimer)(run, self.mesh)

        status(f"compiling {cell}")
        on_all_hosts(make_timer)

    def _time(self, cell: _Cell) -> None:
        def slowest(steps: int) -> dict[str, Any]:
            assert cell.timer
            return max(on_all_hosts(functools.partial(cell.timer.time, steps)), key=lambda one: one["step_ms"])

        figures = slowest(1)
        if (steps := int(min(self.steps, 1000 * _SECONDS_A_TIMING / figures["step_ms"]))) > 1:
            figures = slowest(steps)
        cell.figures = {key: figures[key] for key in _REPORTED} | {"problem": None}
        status(f"{cell}: {figures['tokens_per_second']:,.0f} tokens a second")

    def _estimate(self, cell: _Cell) -> None:
        """`plan`'s for these very devices if there is time, and otherwise any that is on record for their kind."""
        if not (chip := chip_of(first_device(self.mesh).device_kind)):
            return
        if chip.name in cell.workload.estimates:
            cell.estimate = {"mfu": cell.workload.estimates[chip.name], "tpu": f"{chip.name}-4", "recorded": True}
        if not cell.timer or cell.figures["problem"] or self._elapsed() + _SECONDS_AN_ESTIMATE > self.time_limit:
            return
        try:
            planned = on_all_hosts(cell.timer.estimate)[0]
        except PassedOver as reason:
            status(f"no estimate for {cell}: {reason}")
            return
        if planned and planned["fits"]:
            cell.estimate = {"mfu": planned["mfu_with_collectives"], "tpu": planned["tpu"], "recorded": False}

    def _row(self, own: _Cell, plain: _Cell) -> dict[str, Any]:
        chip = chip_of(first_device(self.mesh).device_kind)
        return {
            "workload": own.workload.title,
            "length": own.workload.length,
            "measured": own.figures,
            "xla": plain.figures,
            "estimate": own.estimate,
            "levanter_texts_per_second": own.workload.levanter.get(chip.name) if chip else None,
        }

    def _elapsed(self) -> float:
        return max(hosts.exchange("reading the clock", self.clock() - self._began))


def _check(name: str, work: Callable[[], str]) -> dict[str, Any]:
    status(f"checking {name}")
    return {"name": name, **combined(attempt(work), name)}
