"""`plan` from a config to its report, with CPU devices and their compiler in place of libtpu's."""

import jax
import pytest

from bertjax.core.run_config import read_run_config
from bertjax.planning import chips, cost, estimate, hlo, offline, report
from bertjax.planning.plan import plan_run

SMALL = {"task": "pretrain", "model": "tiny", "architecture.num_layers": 1, "architecture.vocab_size": 64}
SMALL |= {"data.max_length": 16, "train.batch_size": 16, "train.steps": 10}


@pytest.fixture(autouse=True)
def cpu_slice(monkeypatch):
    monkeypatch.setattr(offline, "devices_of", lambda tpu: jax.devices()[: tpu.chips])
    monkeypatch.setattr(estimate, "_coordinates", lambda _: [(0, 0), (0, 1), (1, 0), (1, 1)])


@pytest.mark.slow
def test_a_step_is_compiled_and_its_cycles_become_the_runs_time(monkeypatch, tmp_path):
    matmul = hlo.Instruction("dot", "f32[]", "dot", "", "")
    monkeypatch.setattr(cost, "charges", lambda *_: [cost.Charge(matmul, "compiler", 1, chips.CHIPS["v5e"].clock)])
    figures = plan_run(read_run_config(SMALL), "v5e-4", str(tmp_path / "step.hlo"))
    assert figures["fits"] and figures["workload"]["tokens_per_chip"] == 64
    assert (figures["step_ms"], figures["run_seconds"]) == (1000, 10)
    assert hlo.parse((tmp_path / "step.hlo").read_text()).entry
    assert "0:00:10 (10 steps)" in report.describe_plan(figures)


@pytest.mark.parametrize(
    ("keys", "tpu", "remedy"),
    [
        ({}, "v5e-4", "set train.accumulation=2, or set compute.remat=true"),
        ({"compute.scan": True}, "v5e-4", "set train.accumulation=2"),  # a scan recomputes already
        ({"compute.remat": True, "train.sharding": "replicated"}, "v5e-4", "=2, or set train.sharding=fsdp"),
        ({"compute.remat": True, "train.sharding": "replicated"}, "v5e-1", "set train.accumulation=2"),
    ],
)
def test_a_step_that_does_not_fit_gets_only_remedies_that_save_memory(monkeypatch, keys, tpu, remedy):
    refused = {"fits": False, "hbm_bytes": 17, "hbm_capacity_bytes": 16}
    monkeypatch.setattr("bertjax.planning.plan.estimate", lambda *_: refused)
    assert plan_run(read_run_config(SMALL, keys), tpu)["remedy"].endswith(f"{remedy}, or lower train.batch_size")
