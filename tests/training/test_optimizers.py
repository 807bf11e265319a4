"""Optimizers by config and passed in, and their state in a checkpoint."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core.run_config import TrainConfig
from bertjax.training.optimizer import make_optimizer
from tests.support.helpers import ROOT, assert_trees_close, logged, results

SMALL = {"model": "tiny", "data.eval": [], "train.steps": 4}
SMALL |= {"architecture": {"hidden_size": 64, "intermediate_size": 64, "num_layers": 1, "max_positions": 16}}
# Its state has half-precision moments, a random key, an infinite scalar and an empty array.
ODD = optax.chain(
    optax.add_noise(1e-4, 0.5, 0),
    optax.lion(1e-3, mu_dtype=jnp.bfloat16),
    optax.contrib.reduce_on_plateau(accumulation_size=9),
    optax.GradientTransformation(lambda _: jnp.zeros(0), lambda updates, state, _: (updates, state)),
)


def first_update(name, gradient):
    train = TrainConfig(optimizer=name, learning_rate=1, warmup=0, weight_decay=0, clip_norm=0)
    grads = {"encoder": {"layer_0": {"kernel": gradient}, "embeddings": {"words": gradient}}}
    optimizer = make_optimizer(train, 10, 1)
    updates, state = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)
    return -updates["encoder"]["layer_0"]["kernel"], -updates["encoder"]["embeddings"]["words"], state


def test_muon_orthogonalizes_the_layers_matrices_and_leaves_the_rest_to_adam():
    left, right = (np.linalg.qr(np.random.default_rng(size).normal(size=(size, 8)))[0] for size in (16, 32))
    gradient = np.float32(left * np.geomspace(1, 0.05, 8) @ right.T)
    kernel, words, _ = first_update("muon", gradient)
    strengths = np.diag(left.T @ kernel @ right)
    assert strengths.min() > 0.5 * strengths.max() > 0  # where the gradient's differ by 20 times
    assert np.sqrt(np.square(kernel).mean()) == pytest.approx(0.2, rel=1e-4)
    np.testing.assert_allclose(words, np.sign(gradient), atol=1e-2)


def test_adafactor_keeps_a_row_and_a_column_for_a_matrix():
    rows, columns = np.random.default_rng(0).normal(size=(2, 128))
    kernel, _, state = first_update("adafactor", np.float32(np.outer(rows, columns)))
    np.testing.assert_allclose(kernel, np.sign(np.outer(rows, columns)), atol=1e-3)
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 128


@pytest.mark.parametrize("name", ["adafactor", "muon", "passed in"])
def test_a_resumed_run_is_bit_identical(classify, tmp_path, name):
    keys, optimizer = ({}, ODD) if name == "passed in" else ({"train.optimizer": name}, None)
    config = classify | SMALL | keys
    whole = bertjax.train(config, {"output": tmp_path / "whole"}, optimizer=optimizer)
    bertjax.train(config, optimizer=optimizer, callbacks=[lambda event: event.step == 2])
    assert_trees_close(bertjax.train(config, optimizer=optimizer).params, whole.params)
    assert results(config["output"])["train"]["resumed_from"] == 2


def test_an_optimizer_that_is_passed_in_replaces_the_configs(classify, capsys):
    config = classify | {"task": "pretrain", "data.eval": [], "train.steps": 1}
    before, after = bertjax.load(config["model"]), bertjax.train(config, optimizer=optax.sign_sgd(0.25))
    moved = after.params["heads"]["masked_lm"]["bias"] - before.params["heads"]["masked_lm"]["bias"]
    np.testing.assert_allclose(np.abs(moved), 0.25, rtol=1e-5)
    assert "does not use 'train.learning_rate'" in capsys.readouterr().err
    assert "learning_rate" not in logged(config["output"])[0]
    for other, message in (None, "train.optimizer"), (optax.adam(1), "the optimizer that was passed in"):
        with pytest.raises(BertjaxError, match=f"cannot resume.*{message}"):
            bertjax.train(config, optimizer=other)
    with pytest.raises(BertjaxError, match="must be an Optax transformation"):
        bertjax.train(config, optimizer=optax.adam)


def test_a_version_3_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v3", tmp_path / "v3"))
    bertjax.train("run.toml")
    assert results("run")["train"]["resumed_from"] == 2
    expected = [entry["loss"] for entry in logged("whole")]
    assert [entry["loss"] for entry in logged("run")] == pytest.approx(expected, abs=1e-5)
