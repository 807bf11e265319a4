"""The verbs about devices: estimate a run, time it, and check the machine."""

import functools
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from bertjax.base.errors import BertjaxError, first_line
from bertjax.base.notices import notice
from bertjax.cli.common import cache_compilations
from bertjax.core.run_config import RunConfig, read_run_config
from bertjax.parallel import versions
from bertjax.planning import child, offline, report

_TIME_LIMIT = 600
_SUITES_KEYS = ("cluster.", "compute.", "train.shard", "train.overlap")
_DOCTORS_KEYS = ("output", "cluster.", "compute.", "train.shard")


def add_plan_arguments(command: ArgumentParser) -> None:
    command.add_argument("--tpu", metavar="SLICE", required=True, help="such as v4-128, v5e-8, v5p-8 or v6e-4")
    command.add_argument("--hlo", metavar="FILE", help="write the compiled program there")


def plan(options: Namespace) -> None:
    """Compile the training step for a TPU slice without one, and estimate its memory and speed."""
    work = functools.partial(_plan, options.config, options.overrides, options.tpu, options.hlo)
    try:
        figures = child.call(work, offline.ENVIRONMENT)
    except child.Crashed as crash:
        installed = " and ".join(f"{name} {versions.installed(name)}" for name in versions.KNOWN_GOOD)
        advice = f"if memory did not run out, then {versions.remedy()}"
        raise BertjaxError(f"compiling for the TPU crashed ({crash}) with {installed}; {advice}") from None
    print(json.dumps(figures) if options.json else report.describe_plan(figures))


def _plan(config_file: str | None, overrides: Mapping[str, Any], tpu: str, hlo_file: str | None) -> dict[str, Any]:
    """Return the plan's figures. This runs in a child process, as the compiler may crash."""
    config = read_run_config(config_file, overrides)
    problem = versions.version_problem()
    if problem:
        may_work = config.compute.attention == "xla" or versions.has_newer_libtpu()
        if not may_work:
            raise BertjaxError(problem)
        notice(problem)
    offline.prepare_process()
    from bertjax.planning.plan import plan_run

    return plan_run(config, tpu, hlo_file)


def add_bench_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--steps", type=int, default=20, help="steps to time after the warm-up (default: 20)")
    add("--profile", metavar="DIR", nargs="?", const="profile", help="write a trace (default: ./profile)")
    add("--infer", action="store_true", help="time the forward pass that predict or embed runs")
    add("--tune", action="store_true", help="try settings, and print the fastest as config keys")
    add("--suite", action="store_true", help="time a fixed set of workloads, and print one table")
    add("--time-limit", metavar="SECONDS", type=float, help=f"for --tune or --suite (default: {_TIME_LIMIT})")


def bench(options: Namespace) -> int:
    """Time real training steps or the forward pass on the attached devices, or find the fastest settings."""
    config = read_run_config(options.config, options.overrides)
    seconds = _TIME_LIMIT if options.time_limit is None else options.time_limit
    if options.steps < 1:
        raise BertjaxError(f"--steps must be at least 1, not {options.steps}")
    if not seconds > 0:
        raise BertjaxError(f"--time-limit must be above 0, not {seconds:g}")
    if options.time_limit and not (options.tune or options.suite):
        raise BertjaxError("--time-limit is for --tune or --suite; without them, --steps sets the length")
    if options.profile and options.tune:
        raise BertjaxError("--profile traces one setting; run --tune first, and then --profile with its keys")
    if options.suite:
        return _suite(options, config, seconds)
    from bertjax.planning.bench import bench_forward, bench_run, tune_run

    cache_compilations()
    if options.tune:
        figures = tune_run(config, options.steps, seconds, options.infer)
        describe = report.describe_tuning
    elif options.infer:
        figures = bench_forward(config, options.steps, options.profile)
        describe = report.describe_forward
    else:
        figures = bench_run(config, options.steps, options.profile)
        describe = report.describe_bench
    print(json.dumps(figures) if options.json else describe(figures))
    return 0


def _suite(options: Namespace, config: RunConfig, seconds: float) -> int:
    flags = [f"--{flag}" for flag in ("tune", "infer", "profile") if getattr(options, flag)]
    keys = [key for key in options.overrides if not key.startswith(_SUITES_KEYS)]
    unused = flags + keys
    if unused:
        problem = f"--suite times fixed workloads, and does not take {', '.join(unused)}"
        raise BertjaxError(f"{problem}; to time a run of your own, leave out --suite")
    from bertjax.planning.suite import run_suite

    cache_compilations()
    figures = run_suite(config, options.steps, seconds)
    print(json.dumps(figures) if options.json else report.describe_suite(figures))
    return 0 if figures["ok"] else 1


def doctor(options: Namespace) -> int:
    """Check the versions, devices, kernels and output folder on every host, and time a reference step."""
    config = read_run_config(options.config, options.overrides)
    config.cluster.check()
    unused = [key for key in options.overrides if not key.startswith(_DOCTORS_KEYS)]
    if unused:
        notice(f"doctor does not use {', '.join(unused)}")
    describe = json.dumps if options.json else report.describe_checks
    try:
        from bertjax.planning import doctor
    except Exception as error:  # as when jax and jaxlib do not match; no other check can then be made
        detail = f"JAX does not import ({first_line(error):.300}); {versions.remedy()}"
        failure = {"name": "versions", "ok": False, "detail": detail, "seconds": 0}
        print(describe({"ok": False, "checks": [failure]}))
        return 1
    findings = doctor.examine(config)
    print(describe(findings))
    doctor.exit_if_stuck()
    return 0 if findings["ok"] else 1
