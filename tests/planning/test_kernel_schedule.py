"""How `plan` charges the kernels. A stand-in writes the schedules that libtpu would."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from bertjax import BertjaxError, ModelConfig
from bertjax.nn.compute import Compute
from bertjax.nn.kernels import check
from bertjax.nn.kernels.catalog import Call
from bertjax.planning import estimate, kernel_schedule
from bertjax.planning.chips import parse_slice


def cycles_with(monkeypatch, schedules, code=0):
    def compile_alone(command, env, **_):
        window = json.loads(command[-1])[7]
        for name, bundles in schedules.items():
            dump = Path(re.search(r"dump_to=(\S+)", env["LIBTPU_INIT_ARGS"])[1])
            (dump / f"1-{name}_segmented-schedule-analysis_final.txt").write_text(f"total scheduled bundles: {bundles}")
        return subprocess.CompletedProcess(command, code, json.dumps([(10 if window else 40, 0, 1.0)] * 3), "")

    monkeypatch.setattr(kernel_schedule.subprocess, "run", compile_alone)
    config = ModelConfig(local_window=64, global_every=3).with_dropout(0.0)
    bert = SimpleNamespace(config=config, compute=Compute("bfloat16", "pallas"))
    task_step = SimpleNamespace(bert=bert, bert_at=lambda _: bert, config=SimpleNamespace(accumulation=1))
    return estimate._kernel_cycles(task_step, SimpleNamespace(token_ids=np.zeros((4, 1024))), parse_slice("v5e-4"))


def test_a_pass_is_charged_its_mean_over_local_and_global_layers(monkeypatch, capsys):
    bundles = {"blocks_forward": 1, "blocks_backward": 3}
    assert cycles_with(monkeypatch, bundles) == {name: 20 * count for name, count in bundles.items()}
    assert "also those that it skips" in capsys.readouterr().err


@pytest.mark.parametrize(("code", "cause"), [(0, "blocks_forward, as this libtpu wrote no schedule"), (-11, "crashed")])
def test_a_kernel_that_cannot_be_counted_is_named(monkeypatch, code, cause):
    with pytest.raises(BertjaxError, match=f"cannot count .*{cause}.*compute.attention=xla"):
        cycles_with(monkeypatch, {}, code)


@pytest.mark.parametrize(
    ("name", "length", "window"), [("short", 128, None), ("blocks", 256, None), ("blocks", 256, 64)]
)
def test_the_passes_have_the_names_that_plan_looks_for(name, length, window):
    traced = check.trace(name, Call(length, 128, 2, "bfloat16", window=window), jax.devices()[0], rows=1)
    calls = kernel_schedule.equations(traced.jaxpr, "pallas_call")
    assert tuple(call.params["name"] for call in calls) == kernel_schedule.PASSES[name]
