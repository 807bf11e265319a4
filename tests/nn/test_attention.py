import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.nn.dropout import derive, dropout, keeps, keeps_by_floats
from bertjax.nn.kernels import attention_reference, attention_tpu, catalog, check, short_passes, vmem
from bertjax.nn.kernels.catalog import Call

kernel = functools.partial(attention_tpu.attend, interpret=True)
SEED = np.uint32(7)
each_rule = pytest.mark.parametrize("rule", [keeps, keeps_by_floats])


def both_passes(attend, query, key, value, out_grad, ids, **options):
    def run(*qkv):
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, ids, **options), *qkv)
        return out, *pull_back(jnp.asarray(out_grad))

    return [np.asarray(x, np.float32) for x in jax.jit(run)(query, key, value)]


@pytest.mark.parametrize(
    ("length", "hidden", "heads", "rate", "dtype"),
    [
        (128, 128, 2, 0.0, "float32"),
        (128, 256, 4, 0.1, "float32"),
        (256, 128, 4, 0.3, "float32"),
        (384, 128, 1, 0.1, "float32"),
        (512, 256, 4, 0.1, "float32"),
        (128, 256, 4, 0.1, "bfloat16"),
    ],
)
def test_kernel_equals_plain_jax_in_both_passes(length, hidden, heads, rate, dtype):
    rng = np.random.default_rng(0)
    tensors = [jnp.asarray(rng.normal(size=(3, length, hidden)), dtype) for _ in range(4)]
    packed = np.repeat([1, 2, 3, 0], [37, 1, length - 50, 12])
    ids = np.stack([packed, np.ones(length, int), np.zeros(length, int)])
    options = {"heads": heads, "rate": rate, "seed": SEED}
    expected = both_passes(attention_reference.attend, *tensors, ids, **options)
    for actual, wanted in zip(both_passes(kernel, *tensors, ids, **options), expected, strict=True):
        assert np.abs(actual - wanted).max() < (5e-6 if dtype == "float32" else 2e-2) * np.abs(wanted).max()


@pytest.mark.parametrize(
    "call",
    [
        Call(500, 128, 1, "float32", 0.1, window=64, relative="rotary"),
        Call(200, 128, 2, "float32", 0.1, relative="bias"),
        Call(256, 128, 1, "float32", 0.1, relative="disentangled"),
        pytest.param(Call(500, 128, 2, "bfloat16", window=100), marks=pytest.mark.slow),
        pytest.param(Call(100, 128, 4, "float32", window=3, relative="rotary"), marks=pytest.mark.slow),
        pytest.param(Call(384, 256, 4, "bfloat16", window=70, relative="bias"), marks=pytest.mark.slow),
        pytest.param(Call(100, 512, 8, "bfloat16", 0.1, relative="disentangled"), marks=pytest.mark.slow),
    ],
    ids=lambda call: f"{call.length}-{call.dtype}-{call.window}-{call.relative}",
)
def test_windows_and_relative_positions_equal_plain_jax_in_both_passes(call):
    kernel = catalog.bind("short", call, interpret=True)
    plain = functools.partial(attention_reference.attend, heads=call.heads, rate=call.rate, window=call.window)
    errors = jax.jit(functools.partial(check._errors, kernel, plain, True))(*check._probe(call))
    assert len(errors) == {"none": 4, "rotary": 5, "bias": 5, "disentangled": 6}[call.relative]
    assert np.max(errors) < (2e-5 if call.dtype == "float32" else 0.03)


@pytest.mark.parametrize("length", [128, 256, 384, 512])
def test_the_bands_hold_each_query_once_with_every_key_in_its_window(length):
    distances = abs(np.arange(length)[:, None] - np.arange(length))
    for window in 1, 63, 64, 65, 128, 129, 300, 1000:
        bands = short_passes.bands(length, window, "none")
        covered = np.zeros((length, length), int)
        for band in bands:
            covered[band.keys, band.queries] += 1
        assert (covered[distances <= window] == 1).all()
        assert sum(band.shape[1] for band in bands) == length


@pytest.mark.parametrize(
    "call",
    [
        Call(128, 4096, 32, "float32", 0.1),  # whose scores alone would allow one step for the whole width
        Call(512, 1024, 16, "float32", 0.1, window=64, relative="rotary"),
        Call(512, 768, 12, "float32", 0.1, relative="bias"),
        Call(512, 1024, 16, "float32", 0.1, relative="disentangled"),
    ],
)
def test_both_passes_fit_in_the_vmem_of_every_chip(call):
    needs = vmem.traced_needs(check.trace("short", call, jax.devices()[0], rows=2).jaxpr)
    assert len(needs) == 2 and not catalog.obstacle("short", call)
    assert [chip for chip, capacity in vmem.CAPACITY.items() if max(needs) > capacity] == []


def test_a_shape_is_refused_if_even_one_tile_of_heads_does_not_fit_in_vmem():
    call = Call(512, 128, 4, "float32", relative="bias")
    need = max(vmem.traced_needs(check.trace("short", call, jax.devices()[0], rows=2).jaxpr))
    assert f"needs {need / vmem.MIB:.1f} MiB" in catalog.obstacle("short", call)


def test_huge_scores_of_other_sequences_do_not_leak():
    ids = np.repeat([1, 2], 64)[None]
    query = np.ones((1, 128, 128), np.float32)
    key, value = query * np.where(ids == 1, -100, 100)[..., None], query * ids[..., None]
    out, *grads = both_passes(kernel, query, key, value, query, ids, heads=2)
    np.testing.assert_allclose(out, value, rtol=1e-5)
    assert all(np.isfinite(grad).all() for grad in grads)


@functools.cache
def masks_at(step, rule):
    """Each pass's `[rows, heads, queries, keys]` mask: with uniform attention, identity values show it."""
    identity = np.tile(np.eye(128, dtype=np.float32), (4, 1, 3))
    options = {"heads": 3, "rate": 0.1, "seed": derive(SEED, step), "mask_rule": rule}
    out, _, _, value_grad = both_passes(
        kernel, 0 * identity, 0 * identity, identity, identity, np.ones((4, 128), int), **options
    )
    np.testing.assert_allclose(out[out > 0], 1 / 128 / 0.9, rtol=1e-5)
    by_head = (4, 128, 3, 128)
    return out.reshape(by_head).transpose(0, 2, 1, 3) > 0, value_grad.reshape(by_head).transpose(0, 2, 3, 1) > 0


@each_rule
def test_both_passes_use_the_same_mask(rule):
    np.testing.assert_array_equal(*masks_at(0, rule))


@each_rule
def test_the_kernel_draws_the_references_mask(rule):
    identity = jnp.tile(jnp.eye(128), (4, 1, 3))
    options = {"heads": 3, "rate": 0.1, "seed": derive(SEED, 0), "mask_rule": rule}
    out = attention_reference.attend(0 * identity, 0 * identity, identity, np.ones((4, 128), int), **options)
    np.testing.assert_array_equal(out.reshape(4, 128, 3, 128).transpose(0, 2, 1, 3) > 0, masks_at(0, rule)[0])


@each_rule
def test_keep_rate_and_its_spread_are_binomial(rule):
    mask = masks_at(0, rule)[0]
    assert mask.mean() == pytest.approx(0.9, abs=0.003)
    for axis in 2, 3:
        assert mask.sum(axis).var() == pytest.approx(128 * 0.9 * 0.1, rel=0.15)


@pytest.mark.parametrize("axis", range(5), ids=["steps", "rows", "heads", "queries", "keys"])
@each_rule
def test_masks_are_independent_along(axis, rule):
    masks = np.moveaxis(np.stack([masks_at(step, rule)[0] for step in range(3)]), axis, 0)
    slices = masks.reshape(len(masks), -1)
    correlations = np.corrcoef(slices)[np.triu_indices(len(slices), 1)]
    assert np.abs(correlations).max() < 5 / np.sqrt(slices.shape[1])


def test_hidden_dropout_is_unbiased_and_uncorrelated():
    kept = np.asarray(dropout(jnp.ones((8, 512, 256)), 0.1, SEED)).reshape(-1, 256)
    assert kept.mean() == pytest.approx(1, abs=0.002)
    assert np.abs(np.corrcoef(kept.T)[np.triu_indices(256, 1)]).max() < 5 / np.sqrt(len(kept))
    assert (kept > 0).sum(1).var() == pytest.approx(256 * 0.9 * 0.1, rel=0.1)
