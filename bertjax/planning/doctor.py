"""What `bertjax doctor` does: every host makes every check, whatever became of the others, and all get one report."""

import functools
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax

from bertjax.base import storage
from bertjax.base.errors import BertjaxError, first_line
from bertjax.base.notices import status
from bertjax.core.run_config import RunConfig
from bertjax.parallel import cluster, hosts
from bertjax.planning import checks

STUCK = "bertjax-stuck-check"
"""The name of a thread whose check was given up on"""


def examine(run: RunConfig) -> dict[str, Any]:
    found: list[dict[str, Any]] = []

    def check(name: str, work: Callable[..., str], *arguments: Any, limit: float | None = run.cluster.timeout) -> None:
        status(f"checking {name}")  # which is all that is left of a check that kills the process
        began = time.perf_counter()
        trial = functools.partial(attempt, work, *arguments)
        own = _within(limit, trial) if limit else trial()
        found.append({"name": name, **combined(own, name), "seconds": round(time.perf_counter() - began, 2)})

    check("hosts", _join, run, limit=None)
    check("versions", checks.versions)
    check("devices", checks.attached, run)
    check("bfloat16", checks.bfloat16)
    check("kernels", checks.kernels)

    mark = f".doctor-{uuid.uuid4().hex}"
    try:
        check("output", checks.writing, run, mark)
        if run.output and _has_company():
            check("shared output", checks.sharing, run, _from_all("naming files", mark))
    finally:
        _within(run.cluster.timeout, lambda: attempt(lambda: storage.remove(checks.folder_for(run) / mark)))

    # These come last, since a device that hangs in one is lost to the rest.
    check("collective", checks.collective, run)
    check("reference step", checks.reference_step, run)
    return {"ok": all(one["ok"] for one in found), "checks": found}


def exit_if_stuck() -> None:
    """An ordinary exit would wait for the device that a check was given up on."""
    if any(thread.name == STUCK for thread in threading.enumerate()):
        sys.stdout.flush()
        try:
            jax.distributed.shutdown()  # or else JAX ends the other hosts before they have reported
        finally:
            os._exit(1)


def _join(run: RunConfig) -> str:
    cluster.join(run.cluster)
    return "joined" if jax.distributed.is_initialized() else "this one alone"


def attempt(work: Callable[..., Any], *arguments: Any) -> tuple[bool, str]:
    """Whether a check passes, and what it found."""
    try:
        return True, work(*arguments)
    except BertjaxError as error:
        return False, " ".join(str(error).splitlines())
    except Exception as error:  # JAX, its compilers and a bucket's client each raise their own kinds
        return False, f"{type(error).__name__}: {first_line(error):.300}"


def _within(seconds: float, trial: Callable[[], tuple[bool, str]]) -> tuple[bool, str]:
    """A collective that another host never enters cannot be broken off, so it is left behind in its thread."""
    outcomes = [(False, f"no answer within {seconds:g} s (cluster.timeout)")]
    thread = threading.Thread(target=lambda: outcomes.append(trial()), daemon=True)
    thread.start()
    thread.join(seconds)
    if len(outcomes) == 1:
        thread.name = STUCK
    return outcomes[-1]


def _has_company() -> bool:
    """False too where the devices do not start, as JAX then cannot tell this host's number."""
    with suppress(RuntimeError):
        return jax.distributed.is_initialized() and jax.process_count() > 1
    return False


def _from_all(topic: str, value: Any) -> list[Any]:
    return hosts.exchange(topic, value) if _has_company() else [value]


def combined(own: tuple[bool, str], name: str) -> dict[str, Any]:
    """Each failure with the hosts that had it, or else what the first host found."""
    outcomes = _from_all(f"checking {name}", own)
    failures: dict[str, list[str]] = {}
    for host, (ok, detail) in enumerate(outcomes):
        if not ok:
            failures.setdefault(detail, []).append(str(host))
    if not failures or len(outcomes) == 1:
        return {"ok": not failures, "detail": outcomes[0][1]}
    return {"ok": False, "detail": "; ".join(f"on host {', '.join(at)}: {detail}" for detail, at in failures.items())}
