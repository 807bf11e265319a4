"""The encoder inside Flax NNX, through its bridge."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import bertjax
from tests.support.helpers import TINY, TOKENIZER, assert_trees_close, random_params


@pytest.mark.slow
def test_the_bridged_encoder_agrees_and_trains_under_nnx_jit():
    config = dataclasses.replace(TINY, num_layers=1)
    model = bertjax.Model(config, jax.device_put(random_params(config)), TOKENIZER)
    inputs = model.tokenize(["where is my card", "a refund"])
    encoder = nnx.bridge.ToNNX(bertjax.nn.Encoder(config), rngs=nnx.Rngs(0)).lazy_init(**inputs)
    nnx.update(encoder, model.params["encoder"])
    np.testing.assert_allclose(encoder(**inputs), model(**inputs).last_hidden_state, atol=1e-5)

    def loss_of(hidden):
        return (hidden[:, 0, 0] ** 2).mean()

    @nnx.jit
    def step(encoder, optimizer, inputs):
        optimizer.update(encoder, nnx.grad(lambda encoder: loss_of(encoder(**inputs)))(encoder))

    step(encoder, nnx.Optimizer(encoder, optax.sgd(0.1), wrt=nnx.Param), inputs)
    grads = jax.jit(jax.grad(lambda params: loss_of(model.apply(params, inputs).last_hidden_state)))(model.params)
    expected = jax.tree.map(lambda weight, grad: weight - 0.1 * grad, model.params, grads)
    assert optax.tree.norm(grads) > 0.1
    assert_trees_close(nnx.to_pure_dict(nnx.state(encoder, nnx.Param)), expected["encoder"], atol=1e-5)
