import json
import subprocess
import sys
import threading

import jax
import pytest

from bertjax.core.run_config import read_run_config
from bertjax.parallel import sharding
from bertjax.planning import checks, doctor, timing
from tests.support.helpers import ROOT
from tests.support.packages import install

SMALL = {"model": "tiny", "architecture.num_layers": 1, "architecture.vocab_size": 64}


@pytest.fixture
def quick(monkeypatch):
    """Without the two checks that compile a model."""
    for name in "kernels", "reference_step":
        monkeypatch.setattr(checks, name, lambda *_: "left out")


def failures(findings):
    return {one["name"]: one["detail"] for one in findings["checks"] if not one["ok"]}


def test_a_sound_machine_passes_and_is_left_as_it_was(cli, quick, tmp_path):
    [findings] = cli("doctor", {"output": tmp_path / "runs/new"}, "--json").lines
    assert findings["ok"] and len(findings["checks"]) == 8 and not list(tmp_path.iterdir())


def test_every_fault_is_found_and_stops_no_other_check(cli, quick, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, jax="0.7.2", libtpu="0.0.21.1"))
    monkeypatch.setattr(checks.jnp, "matmul", lambda x, y, **_: jax.lax.dot(x, y))  # which rounds its sums
    monkeypatch.setattr(sharding, "gather", lambda part, _: jax.lax.all_gather(2 * part, "shard", tiled=True))
    monkeypatch.setattr(checks, "kernels", lambda: 1 / 0)
    (tmp_path / "file").touch()
    keys = {"output": tmp_path / "file/run", "compute.device": "tpu"}
    ran = cli("doctor", keys, "--json")
    found = failures(json.loads(ran.out))
    expected = {"versions": "pip install", "devices": "found a CPU", "bfloat16": "off by", "kernels": "by zero"}
    expected |= {"output": "cannot write", "collective": "is wrong"}
    assert ran.code == 1 and found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())
    text = cli("doctor", keys).out
    assert "6 of 8 checks failed" in text and "FAILED  bfloat16" in text and "ok      reference step" in text


def test_a_check_that_hangs_is_given_up_on(quick, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(checks, "collective", lambda _: released.wait(30))
    findings = doctor.examine(read_run_config({"cluster.timeout": 1}))
    [*stuck] = (thread for thread in threading.enumerate() if thread.name == doctor.STUCK)
    released.set()
    for thread in stuck:
        thread.join()
    assert stuck and "no answer within 1 s" in failures(findings)["collective"] and findings["checks"][-1]["ok"]


def test_a_jax_that_does_not_import_is_a_finding(tmp_path):
    (tmp_path / "jax.py").write_text("raise RuntimeError('jaxlib is too old')")
    command = [sys.executable, "-m", "bertjax", "doctor", "--json"]
    ran = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert ran.returncode == 1 and "jaxlib is too old" in failures(json.loads(ran.stdout))["versions"]


def test_a_kernel_that_differs_is_named(monkeypatch):
    monkeypatch.setattr("bertjax.nn.kernels.check.check_kernels", lambda _: {"pallas": None, "splash": "it differs"})
    assert doctor.attempt(checks.kernels) == (False, "splash: it differs")


@pytest.mark.slow
def test_the_reference_step_is_timed_and_must_be_finite(monkeypatch):
    monkeypatch.setattr(checks, "_REFERENCE", checks._REFERENCE | SMALL)
    assert "256 tokens a device in rows of 128" in checks.reference_step(read_run_config())
    time_steps = timing.time_steps

    def poisoned(task_step, state, *others):
        return time_steps(task_step, state._replace(params=jax.tree.map(lambda x: x / 0, state.params)), *others)

    monkeypatch.setattr(timing, "time_steps", poisoned)
    assert "not finite" in doctor.attempt(checks.reference_step, read_run_config())[1]
