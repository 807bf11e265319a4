"""`bertjax doctor`: every host makes every check, whatever became of the others, and all get one report."""

import functools
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import jax

from bertjax.base import storage
from bertjax.base.notices import status
from bertjax.core.run_config import RunConfig
from bertjax.parallel import cluster
from bertjax.planning import checks
from bertjax.planning.trials import Outcome, attempt, combined, from_all_hosts, has_other_hosts

STUCK = "bertjax-stuck-check"
"""A thread gets this name when its check is given up on."""


def examine(config: RunConfig) -> dict[str, Any]:
    """Make every check, and return what each found and whether all passed."""
    findings: list[dict[str, Any]] = []
    timeout = config.cluster.timeout

    def check(name: str, work: Callable[..., str], *arguments: Any, limit: float | None = timeout) -> None:
        status(f"checking {name}")  # this line is all that is left of a check that kills the process
        began = time.perf_counter()
        trial = functools.partial(attempt, work, *arguments)
        outcome = _within(limit, trial) if limit else trial()
        findings.append({"name": name, **combined(outcome, name), "seconds": round(time.perf_counter() - began, 2)})

    check("hosts", _join, config, limit=None)
    check("versions", checks.versions)
    check("devices", checks.attached, config)
    check("bfloat16", checks.bfloat16)
    check("kernels", checks.kernels)

    file_name = f".doctor-{uuid.uuid4().hex}"
    try:
        check("output", checks.writing, config, file_name)
        if config.output and has_other_hosts():
            check("shared output", checks.sharing, config, from_all_hosts("naming files", file_name))
    finally:
        _within(timeout, functools.partial(attempt, _remove, config, file_name))

    # These come last, since a device that hangs in one is lost to the rest.
    check("collective", checks.collective, config)
    check("reference step", checks.reference_step, config)
    return {"ok": all(finding["ok"] for finding in findings), "checks": findings}


def exit_if_stuck() -> None:
    """End the process at once if a check was given up on, as an ordinary exit would wait for its device."""
    if any(thread.name == STUCK for thread in threading.enumerate()):
        sys.stdout.flush()
        try:
            jax.distributed.shutdown()  # or else JAX ends the other hosts before they have reported
        finally:
            os._exit(1)


def _join(config: RunConfig) -> str:
    cluster.join(config.cluster)
    return "joined" if jax.distributed.is_initialized() else "this one alone"


def _remove(config: RunConfig, file_name: str) -> None:
    storage.remove(checks.folder_for(config) / file_name)


def _within(seconds: float, trial: Callable[[], Outcome]) -> Outcome:
    """Return the trial's outcome, or a failure if it takes longer.

    A collective that another host never enters cannot be broken off, so it is left behind in its thread.
    """
    outcomes: list[Outcome] = []
    thread = threading.Thread(target=lambda: outcomes.append(trial()), daemon=True)
    thread.start()
    thread.join(seconds)
    if outcomes:
        return outcomes[0]
    thread.name = STUCK
    return Outcome(False, f"no answer within {seconds:g} s (cluster.timeout)")
