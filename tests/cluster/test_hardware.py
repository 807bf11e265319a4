"""`doctor`, `bench --tune` and `bench --suite` on two hosts, of which the second has a fault."""

import json

import pytest

pytestmark = pytest.mark.cluster

DOCTOR = """
from bertjax.planning import checks
checks._REFERENCE |= {"model": "tiny", "architecture.num_layers": 0, "architecture.vocab_size": 64}
checks.kernels = lambda: str(1 / (not is_second))
"""
HANGING = """
from bertjax.planning import checks
checks.kernels = checks.reference_step = lambda *_: "left out"
if is_second:
    checks.collective = lambda _: 1 / 0
"""
TUNE = """
from bertjax.planning import bench
from bertjax.training.build import Run
with_config, time_steps = Run.with_config, bench.time_steps

def failing(self, config, mesh):
    assert not (is_second and config.compute.remat), "RESOURCE_EXHAUSTED"
    return with_config(self, config, mesh)

def skewed(task_step, *arguments):
    times = {"fsdp": (1, 9), "replicated": (9, 1), "optimizer": (5, 4)}[task_step.config.sharding]
    return time_steps(task_step, *arguments) | {"step_ms": times[is_second]}

Run.with_config, bench.time_steps = failing, skewed
"""
SUITE = """
from bertjax.planning import checks, suite
from tests.support.failing_kernels import kernels_that_fail
checks.kernels = lambda: "left out"
suite.WORKLOADS = suite.WORKLOADS[4:6]
timer = suite.TrainingTimer

def failing(run, mesh):
    assert not (is_second and run.compute.attention == "auto"), "RESOURCE_EXHAUSTED"
    return timer(run, mesh)

suite.TrainingTimer = failing
stand_ins = kernels_that_fail(lambda name, call: is_second and name == "short")
stand_ins.__enter__()
"""


def on_both(machines, fault, *arguments, code=0, own=({}, {})):
    """The one JSON object that both hosts print."""
    hosts = []
    for host, keys in enumerate(machines.cluster(2)):
        script = f"is_second = {host == 1}\n{fault}\nfrom bertjax.cli.main import main\nraise SystemExit(main())"
        words = [f"{key}={value}" for key, value in (keys | own[host]).items()]
        hosts.append(machines.python("-c", script, *arguments, *words, "--json", devices=2))
    return [json.loads(host.ends_with(code).splitlines()[-1]) for host in hosts]


def failures(findings):
    return {one["name"]: one["detail"] for one in findings["checks"] if not one["ok"]}


def test_every_host_reports_one_hosts_faults(machines, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    first, second = on_both(machines, DOCTOR, "doctor", code=1, own=[{"output": folder} for folder in folders])
    assert failures(first) == failures(second) and failures(first).keys() == {"kernels", "shared output"}
    assert failures(first)["kernels"].startswith("on host 1: ZeroDivisionError")
    assert "4 x cpu on 2 hosts" in first["checks"][-2]["detail"] and not list(tmp_path.glob("*/.doctor*"))


def test_a_collective_that_one_host_misses_does_not_hang_the_other(machines, tmp_path):
    first, second = on_both(machines, HANGING, "doctor", f"output={tmp_path}/run", "cluster.timeout=10", code=1)
    assert failures(first) == failures(second) and failures(first).keys() == {"collective"}
    assert "on host 0: no answer within 10 s" in failures(first)["collective"]


def test_hosts_agree_on_what_is_best_for_the_slowest(machines, classification):
    keys = classification | {"architecture.num_layers": 0}
    first, second = on_both(machines, TUNE, "bench", "--tune", "--steps", 1, own=(keys, keys))
    assert first == second and (first["keys"]["train.sharding"], first["step_ms"]) == ("optimizer", 5)
    assert first["trials"][-1]["problem"].startswith("on host 1, out of memory")


def test_the_suite_goes_on_after_a_row_fails_on_one_host(machines):
    first, second = on_both(machines, SUITE, "bench", "--suite", "--steps", 1, code=1)
    assert first == second and first["devices"] == "4 x cpu on 2 hosts"
    failed, timed = first["rows"]
    assert failed["measured"]["problem"].startswith("on host 1, out of memory") and failed["xla"]["step_ms"] > 0
    assert (timed["measured"]["kernels"], timed["xla"]["kernels"]) == (["blocks"], ["xla"])
