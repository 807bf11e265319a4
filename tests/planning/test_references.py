"""The reference configs that have no pinned estimate."""

from unittest import mock

import jax
import pytest

from bertjax.core.run_config import read_run_config
from bertjax.parallel.mesh import BY_ROWS, make_mesh, on
from bertjax.planning import workload
from bertjax.planning.dry_run import dry_run
from bertjax.training import build as setup
from tests.support.helpers import ROOT
from tests.support.lowering import abstract, work_of

V5E = mock.Mock(platform="tpu", device_kind="TPU v5 lite")


@pytest.mark.parametrize(("name", "chips", "rows", "length"), [("2048", 4, 4, 2048), ("finetune", 1, 32, 128)])
def test_it_has_full_rows_and_lowers_for_a_tpu(name, chips, rows, length, monkeypatch):
    run = read_run_config(ROOT / f"configs/reference_{name}.toml", {"architecture.num_layers": 1})
    mesh = make_mesh(jax.devices()[:chips])
    monkeypatch.setattr(setup, "first_device", lambda _: V5E)
    monkeypatch.setattr("bertjax.nn.kernels.attention_tpu.trace_alone", mock.Mock())  # the trial needs libtpu
    _, trainer, batch_at, _ = dry_run(run, mesh)
    batch, state = batch_at(0), trainer.abstract_state()
    assert batch.token_ids.shape == (chips * rows, length) and (batch.sequence_ids > 0).mean() > 0.99
    expected = {"hidden": 768, "dropout": 0.1, "attention_dropout": 0.1, "activation": "gelu_erf", "dtype": "bfloat16"}
    assert expected.items() <= workload.describe(trainer, batch).items()
    work = work_of(trainer.step.compiled_for(state).trace(state, abstract(batch, on(mesh, BY_ROWS))))
    assert len(work["kernels"]) >= 2 and all(f"{rows}x{length}x768xbf16" in kernel for kernel in work["kernels"])
