"""`bench --suite`: its small form for real, and the rest with a clock and timers that stand in for a TPU's."""

import json
from unittest import mock

import jax
import pytest

from bertjax.core.run_config import read_run_config
from bertjax.parallel.mesh import make_mesh
from bertjax.planning import checks, suite
from bertjax.planning.report import describe_suite
from bertjax.planning.suite_workloads import WORKLOADS
from bertjax.planning.trials import NO_TIME
from tests.support.helpers import ROOT


@pytest.fixture
def v5e(monkeypatch):
    """Each compilation takes 10 s. `faults` has errors by a model's name, its length and its attention."""
    machine = mock.Mock(now=0.0, faults={}, runs=[], steps=[], step_ms=50.0, planned=None)

    class Timer:
        def __init__(self, run, mesh):
            machine.runs.append(run)
            self.key = run.model, run.data.max_length, run.compute.attention

        def compile(self):
            machine.now += 10

        def time(self, steps):
            if self.key in machine.faults:
                raise machine.faults[self.key]
            machine.steps.append(steps)
            speed = 1 if self.key[2] == "xla" else 2
            figures = {"kernels": ["xla" if speed == 1 else "short"], "steps": steps, "step_ms": machine.step_ms}
            return figures | {"tokens_per_second": 400_000 * speed, "tflops_per_device": 50 * speed, "mfu": speed / 4}

        def estimate(self):
            return machine.planned and machine.planned()

    monkeypatch.setattr(suite, "TrainingTimer", Timer)
    monkeypatch.setattr(suite, "ForwardTimer", Timer)
    monkeypatch.setattr(suite, "first_device", lambda _: mock.Mock(platform="tpu", device_kind="TPU v5 lite"))
    monkeypatch.setattr(suite.os, "cpu_count", lambda: 8)
    monkeypatch.setattr(suite, "gc", mock.Mock())
    monkeypatch.setattr(checks, "kernels", lambda: "all are sound")

    def measure(limit=600, **keys):
        return suite.Suite(read_run_config(keys), make_mesh(), 20, limit, lambda: machine.now).measure()

    machine.measure = measure
    return machine


def table_of(figures):
    lines = [line for line in describe_suite(figures).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_table_has_each_workload_beside_xlas_attention_and_others_figures(v5e):
    figures = v5e.measure()
    table = table_of(figures)
    assert figures["ok"] and len(table) == len(WORKLOADS) and json.loads(json.dumps(figures)) == figures
    assert table[0] == [
        "BERT-base, pretraining",
        "128",
        "short",
        "200,000",
        "50.0%",
        "100,000",
        "25.0%",
        "60% on v5e-4",
        "",
    ]
    assert table[-1][-2:] == ["", "96,666"]  # 11.8 texts of 8,192 tokens


def test_a_row_that_fails_or_runs_out_of_memory_loses_no_other(v5e):
    v5e.faults["modernbert-base", 8192, "xla"] = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: <9G> | of `8G`\nmore")
    assert v5e.measure()["ok"]  # which is no fault of ours
    v5e.faults["base", 512, "auto"] = ValueError("broken")
    figures = v5e.measure()
    assert not figures["ok"]
    assert [index for index, row in enumerate(table_of(figures)) if "see below" in row] == [1, 3, 6, 8]
    assert figures["rows"][1]["xla"]["mfu"] == 0.25 and figures["rows"][3]["measured"]["mfu"] == 0.5
    text = describe_suite(figures)
    assert "- BERT-base, pretraining, 512: `failed: broken`" in text
    assert "8,192, with XLA's attention: `out of memory: RESOURCE_EXHAUSTED: <9G> | of '8G'`" in text


def test_a_failed_check_is_reported_and_the_timings_go_on(v5e, monkeypatch):
    monkeypatch.setattr(checks, "kernels", lambda: 1 / 0)
    figures = v5e.measure()
    assert not figures["ok"] and "- kernels: FAILED: " in describe_suite(figures)
    assert not any(row["measured"]["problem"] for row in figures["rows"])


def test_within_a_time_limit_our_own_kernels_come_first(v5e):
    figures = v5e.measure(limit=135)
    assert figures["ok"] and figures["seconds"] == 130
    assert [row["measured"]["problem"] for row in figures["rows"]] == [None] * 9
    assert [row["xla"]["problem"] for row in figures["rows"]] == [None] * 4 + [NO_TIME] * 5


@pytest.mark.parametrize(("step_ms", "steps"), [(50, {1, 20}), (1000, {1, 3}), (5000, {1})])
def test_slow_steps_are_timed_fewer_times(v5e, step_ms, steps):
    v5e.step_ms = step_ms
    v5e.measure()
    assert set(v5e.steps) == steps


def test_plans_estimate_replaces_the_recorded_one_unless_it_fails(v5e):
    v5e.planned = lambda: {"fits": True, "mfu_with_collectives": 0.5, "tpu": "v5e-8"}
    assert table_of(v5e.measure())[0][-2] == "50% on v5e-8"
    v5e.planned = lambda: 1 / 0
    assert table_of(v5e.measure())[0][-2] == "60% on v5e-4"


def test_settings_for_the_hardware_reach_every_workload_and_the_report(v5e):
    figures = v5e.measure(compute={"remat": True}, train={"sharding": "optimizer", "batch_size": 1})
    assert {(run.compute.remat, run.train.sharding) for run in v5e.runs} == {(True, "optimizer")}
    assert figures["settings"] == {"compute.remat": True, "train.sharding": "optimizer"}
    assert "compute.remat=true" in describe_suite(figures).splitlines()[0]


@pytest.mark.parametrize("extra", ["--tune", "--infer", "--profile", "model=tiny", "train.batch_size=8"])
def test_what_would_change_the_workloads_is_refused(cli, extra):
    assert f"does not take {extra.partition('=')[0]};" in cli("bench", "--suite", extra).error


@pytest.mark.parametrize(
    ("index", "name", "chips"),
    [
        (0, "reference_128", 4),
        (1, "reference_512", 4),
        (2, "modernbert_1024", 4),
        (3, "modernbert_8192", 4),
        (4, "reference_finetune", 1),
    ],
)
def test_the_workloads_are_the_shipped_configs(index, name, chips):
    shipped = read_run_config(ROOT / f"configs/{name}.toml").dotted()
    own = read_run_config(WORKLOADS[index].config(chips)).dotted()
    assert {key for key in own if own[key] != shipped[key]} <= {"output", "train.steps", "compute.attention_block"}


def test_the_recorded_estimates_are_those_of_the_results_page():
    rows = [line.split(" | ") for line in (ROOT / "docs/results.md").read_text().splitlines()]
    documented = {row[0]: row[5] for row in rows if row[0].startswith("| Base, ") and len(row) == 7}
    for workload in WORKLOADS:
        for chip, mfu in workload.estimates.items():
            assert documented[f"| Base, {workload.length}, {chip}-4"] == f"{mfu:.0%}"


@pytest.mark.slow
def test_the_small_form_runs_on_a_cpu(cli):
    [figures] = cli("bench", "--suite", "--steps", 1, "--json").lines
    assert figures["small"] and [one["ok"] for one in figures["checks"]] == [True, True]
    assert len(figures["rows"]) == len(WORKLOADS)
    for row in figures["rows"]:
        assert row["measured"]["tokens_per_second"] > 0 and row["measured"]["kernels"] == ["xla"]
        assert row["xla"] == row["measured"] and row["estimate"] is None
    assert "says nothing of speed" in describe_suite(figures)
