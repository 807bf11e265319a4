"""The terms by distance, against their definitions pair by pair."""

import jax
import numpy as np
import pytest

from bertjax.nn.kernels.relative import Bias, Disentangled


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
