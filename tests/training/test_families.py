"""The families after BERT train as it does."""

import dataclasses

import jax
import numpy as np
import pytest

import bertjax
from bertjax.core.run_config import ComputeConfig, read_run_config
from bertjax.core.schema import flatten
from bertjax.parallel.mesh import grid_for, make_mesh
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start
from tests.support.examples import examples
from tests.support.families import FAMILIES, checkpoint_of, folder_of, inputs_and_outputs
from tests.support.helpers import assert_trees_close
from tests.support.runs import one_step_run

TASKS = dict(zip(FAMILIES, ["tag", "embed", "span", "choice", "regress", "multilabel", "classify"], strict=True))


def setup_for(family, task, keys=None):
    # A large epsilon makes Adam's step follow the gradient's size, which it would otherwise hide.
    recipe = {"learning_rate": 0.1, "epsilon": 1.0, "warmup": 0, "clip_norm": 0, "batch_size": 9, "dropout": 0}
    run = {"task": task, "model": str(folder_of(family)), "data.train": examples(task, 9), "train": recipe}
    return read_start(read_run_config(run, keys))


def after_a_step(family, devices, keys):
    setup, mesh = setup_for(family, TASKS[family], keys), make_mesh(jax.devices()[:devices])
    batch = read_train_data(setup).stream(0, 9, 1, grid_for(mesh))(0)
    assert (batch.sequence_ids.max() > 1) == setup.config.data.pack
    step = one_step_run(setup, mesh).step
    return setup.initial_params(), jax.device_get(step(step.init(setup.initial_params()), batch)[0].params)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sharded_and_scanned_equals_alone(family):
    start, alone = after_a_step(family, 1, {"data.pack": False})
    assert_trees_close(after_a_step(family, 4, {"train.sharding": "fsdp", "compute.scan": True})[1], alone, atol=1e-4)
    start, alone = flatten(start), flatten(alone)
    assert not [name for name in start if not name.endswith("bias") and np.array_equal(start[name], alone[name])]


@pytest.mark.parametrize("task", ["classify", "tag"])
def test_modernberts_head_starts_from_the_pretrained_one(task):
    heads = setup_for("modernbert", task).initial_params()["heads"]
    fresh, trained = heads.get("pooler") or heads["tagger"], checkpoint_of("modernbert").params["heads"]["masked_lm"]
    assert_trees_close(fresh["transform"], trained["transform"])


def test_freezing_layers_freezes_all_that_is_below_them():
    setup = setup_for("deberta-v2", "classify", {"train.freeze_layers": 1})
    mask = one_step_run(setup, make_mesh()).step.trainable(setup.initial_params())
    assert {name.partition("/")[0] for name, trains in flatten(mask["encoder"]).items() if trains} == {"layer_1"}


def test_shared_layers_each_give_their_attention():
    inputs, expected = inputs_and_outputs("albert")
    model = dataclasses.replace(bertjax.load(folder_of("albert")), compute=ComputeConfig(remat=True))
    out, real = model(**inputs, output_attentions=True, output_hidden_states=True), inputs["attention_mask"] > 0
    assert (len(out.attentions), len(out.hidden_states)) == (4, 5)
    np.testing.assert_allclose(out.hidden_states[-1][real], expected["last_hidden_state"][real], atol=1e-4)
