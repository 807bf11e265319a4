"""`bertjax bench --suite`: a fixed set of timings, each of which may fail without losing the others.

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
from bertjax.planning.suite_workloads import WORKLOADS, ForwardTimer, TrainingTimer, Workload
from bertjax.planning.trials import NO_TIME, PassedOver, attempt, combined, on_all_hosts

_TRAIN_KEYS = ("train.sharding", "train.shards", "train.overlap")
_SECONDS_A_TIMING = 3
_SECONDS_AN_ESTIMATE = 30  # allowed for, as each kernel is compiled again by itself
_CORES_A_COMPILATION = 4
_MOST_COMPILATIONS = 5
_REPORTED = ("kernels", "steps", "step_ms", "tokens_per_second", "tflops_per_device", "mfu")


def run_suite(config: RunConfig, steps: int, time_limit: float) -> dict[str, Any]:
    """Time the suite's workloads. Of the config, only the settings for the hardware count."""
    with mesh_for(config) as mesh:
        hosts.check_same({**settings_of(config), "--steps": steps, "--time-limit": time_limit})
        return Suite(config, mesh, steps, time_limit).measure()


def settings_of(config: RunConfig) -> dict[str, Any]:
    """Return the keys that the suite takes from the user, where they are not the defaults."""
    defaults = RunConfig().dotted()
    values = config.dotted()
    keys = [key for key in defaults if key.startswith("compute.") or key in _TRAIN_KEYS]
    return {key: values[key] for key in keys if values[key] != defaults[key]}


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
    config: RunConfig
    mesh: Mesh
    steps: int
    """A workload is timed for at most this many, and for fewer if they are slow."""
    time_limit: float
    clock: Callable[[], float] = time.monotonic

    def measure(self) -> dict[str, Any]:
        """Take the figures in their order of worth: our own kernels, XLA's attention, and the compiler's estimates."""
        self._began = self.clock()
        self._longest_group = 0.0
        findings = [_check("versions", checks.versions), _check("kernels", checks.kernels)]
        is_small = first_device(self.mesh).platform == "cpu"
        workloads = [workload.small() for workload in WORKLOADS] if is_small else WORKLOADS

        cells = [_Cell(workload, self.config.compute.attention) for workload in workloads]
        self._time_all(cells)
        xla_cells = [_with_xla(cell) for cell in cells]
        self._time_all([cell for cell in xla_cells if cell.figures["problem"] == NO_TIME])
        for cell in cells:
            self._estimate(cell)

        has_failed = any(cell.figures["problem"] not in (None, NO_TIME) for cell in cells)
        return {
            "ok": all(finding["ok"] for finding in findings) and not has_failed,
            "devices": describe(self.mesh),
            "device_count": self.mesh.size,
            "small": is_small,
            "settings": settings_of(self.config),
            "checks": findings,
            "rows": [self._row(cell, xla_cell) for cell, xla_cell in zip(cells, xla_cells, strict=True)],
            "seconds": self._elapsed(),
        }

    def _time_all(self, cells: Sequence[_Cell]) -> None:
        """Compile a few cells side by side, as that takes most of the time, and then time them in turn."""
        cores = min(hosts.exchange("counting cores", os.cpu_count() or 1))
        at_once = min(max(cores // _CORES_A_COMPILATION, 1), _MOST_COMPILATIONS)
        for start in range(0, len(cells), at_once):
            began = self._elapsed()
            if began + self._longest_group > self.time_limit:
                return
            group = []
            for cell in cells[start : start + at_once]:
                if self._attempt(cell, self._prepare):
                    group.append(cell)
            with ThreadPoolExecutor(at_once, "bertjax-compile") as compiler:
                for cell in group:
                    assert cell.timer
                    compiler.submit(cell.timer.compile)  # an error comes again when the cell is timed
            for cell in group:
                self._attempt(cell, self._time)
            self._longest_group = max(self._longest_group, self._elapsed() - began)

    def _attempt(self, cell: _Cell, work: Callable[[_Cell], None]) -> bool:
        """Say whether the work succeeds. If not, its problem is recorded in the cell."""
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
            config = read_run_config(cell.workload.config(self.mesh.size))
            config = choices.with_keys(config, settings_of(self.config) | {"compute.attention": cell.attention})
            timer_class = TrainingTimer if cell.workload.trains else ForwardTimer
            cell.timer = timer_class(config, self.mesh)

        status(f"compiling {cell}")
        on_all_hosts(make_timer)

    def _time(self, cell: _Cell) -> None:
        def on_slowest_host(steps: int) -> dict[str, Any]:
            assert cell.timer
            by_host = on_all_hosts(functools.partial(cell.timer.time, steps))
            return max(by_host, key=lambda figures: figures["step_ms"])

        figures = on_slowest_host(1)
        steps = int(min(self.steps, 1000 * _SECONDS_A_TIMING / figures["step_ms"]))
        if steps > 1:
            figures = on_slowest_host(steps)
        cell.figures = {key: figures[key] for key in _REPORTED} | {"problem": None}
        status(f"{cell}: {figures['tokens_per_second']:,.0f} tokens a second")

    def _estimate(self, cell: _Cell) -> None:
        """Give the cell `plan`'s estimate for these very devices if there is time, or else one that is on record."""
        chip = chip_of(first_device(self.mesh).device_kind)
        if not chip:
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

    def _row(self, cell: _Cell, xla_cell: _Cell) -> dict[str, Any]:
        chip = chip_of(first_device(self.mesh).device_kind)
        return {
            "workload": cell.workload.title,
            "length": cell.workload.length,
            "measured": cell.figures,
            "xla": xla_cell.figures,
            "estimate": cell.estimate,
            "levanter_texts_per_second": cell.workload.levanter.get(chip.name) if chip else None,
        }

    def _elapsed(self) -> float:
        return max(hosts.exchange("reading the clock", self.clock() - self._began))


def _with_xla(cell: _Cell) -> _Cell:
    """Return the cell of the same work with XLA's attention, which is this one if it ran with that."""
    if cell.figures["kernels"] == ["xla"]:
        return cell
    return _Cell(cell.workload, "xla")


def _check(name: str, work: Callable[[], str]) -> dict[str, Any]:
    status(f"checking {name}")
    return {"name": name, **combined(attempt(work), name)}
