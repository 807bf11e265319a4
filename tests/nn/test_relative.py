"""Relative positions, against their definitions pair by pair."""

import jax
import numpy as np
import pytest

from bertjax.nn.kernels.relative import Bias, Disentangled
from bertjax.nn.kernels.rotary import Rotary, turn_transposed


@pytest.mark.parametrize(("queries", "keys", "ahead"), [(6, 6, 0), (4, 14, -5), (4, 8, 9)])
@pytest.mark.parametrize("static", [(2,), (2, 3)], ids=["traced", "static"])
def test_each_pair_gets_the_terms_of_its_distance_or_of_the_tables_end(queries, keys, ahead, static):
    rng = np.random.default_rng(0)
    query, key = rng.normal(size=(2, queries, 8)), rng.normal(size=(2, keys, 8))
    biases, vectors = rng.normal(size=(9, 2)), rng.normal(size=(2, 9, 8))
    rows = np.clip(ahead + np.arange(keys) - np.arange(queries)[:, None], -4, 4) + 4
    products = query[:, :, None] * vectors[1, rows] + key[:, None] * vectors[0, rows]
    by_head = products.reshape(2, queries, keys, 2, 4).sum(-1) / 4**0.5

    for terms, wanted in (Bias(biases), biases[None, rows]), (Disentangled(*vectors), by_head):
        scores = jax.jit(type(terms).scores, static_argnums=[place + 1 for place in static])
        np.testing.assert_allclose(scores(terms, query, key, 2, ahead), wanted.transpose(0, 3, 1, 2), atol=1e-5)


@pytest.mark.parametrize(("hidden", "head_size"), [(256, 64), (192, 96), (24, 8)])
def test_each_form_of_rotary_positions_turns_pairs_as_complex_numbers(hidden, head_size):
    rng = np.random.default_rng(0)
    x, angles = rng.normal(size=(2, 7, hidden)).astype(np.float32), rng.normal(size=(1, 5, head_size // 2))
    pairs = x.reshape(2, 7, -1, 2, head_size // 2)
    turned = pairs[..., 0, :] + 1j * pairs[..., 1, :]
    turned[:, :5] *= np.exp(1j * angles)[:, :, None]  # the rest is padding
    wanted = np.stack([turned.real, turned.imag], axis=-2).reshape(x.shape)

    def in_a_kernel(rotary, x):
        return jax.vmap(turn_transposed)(x.mT, rotary.transposed(2, 7)).mT

    for turn in Rotary.turn, Rotary.turn_at_full_width, in_a_kernel:
        np.testing.assert_allclose(jax.jit(turn)(Rotary(angles), x), wanted, atol=1e-5)
