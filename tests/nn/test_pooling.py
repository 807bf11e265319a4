import jax.numpy as jnp
import numpy as np
import pytest

from bertjax import Batch
from bertjax.nn.pooling import pool


@pytest.mark.parametrize("length", [16, 520])
@pytest.mark.parametrize(("mode", "reduce"), [("mean", np.mean), ("max", np.max), ("cls", lambda x, _: x[0])])
def test_each_sequence_is_pooled_alone_in_short_and_long_rows(length, mode, reduce):
    hidden = np.random.default_rng(0).standard_normal((1, length, 3), np.float32)
    ids = np.repeat([1, 2, 0], [5, length - 9, 4])[None]
    vectors = pool(jnp.asarray(hidden), Batch(None, None, None, ids, np.array([[0, 5, 0]])), mode)[0]
    np.testing.assert_allclose(vectors[:2], [reduce(hidden[0, :5], 0), reduce(hidden[0, 5:-4], 0)], atol=1e-6)
    assert np.isfinite(vectors[2]).all()
