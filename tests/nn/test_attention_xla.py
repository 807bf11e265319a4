"""XLA's attention on long rows: its results and its memory."""

import functools

import jax
import numpy as np
import pytest

from bertjax.nn.kernels import attention_reference, attention_xla, catalog, check
from bertjax.nn.kernels.catalog import Call

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def bound(attend, call):
    return functools.partial(attend, heads=call.heads, rate=call.rate, window=call.window)


def errors(call):
    kernel = bound(attention_xla.attend_by_blocks, call)
    plain = bound(attention_reference.attend, call)
    return np.array(jax.jit(functools.partial(check._errors, kernel, plain, True))(*check._probe(call)))


@pytest.mark.parametrize(
    "call",
    [
        Call(700, 16, 2, "float32", rate=0.1, window=260, relative="disentangled"),
        slow(Call(300, 16, 2, "float32", rate=0.1, relative="bias")),
        slow(Call(300, 16, 2, "float32", window=20, relative="disentangled")),
    ],
)
def test_blocks_equal_whole_rows_in_both_passes(call):
    assert errors(call).max() < 2e-5


def test_a_keys_gradient_is_added_up_in_float32():
    """Each block of queries adds an equal share, whose last bits a sum in bfloat16 would lose."""
    length = 2048
    zeros = np.zeros((1, length, 8), "bfloat16")
    out_grad = zeros + np.linspace(1, 2, 8, endpoint=False).astype("bfloat16") + np.array(3 / 128, "bfloat16")
    passes = jax.jit(catalog.passes(bound(attention_xla.attend, Call(length, 8, 1, "bfloat16")), training=True))
    value_grad = passes((zeros, zeros, zeros), out_grad, np.ones((1, length), int), np.uint32(0))[3]
    np.testing.assert_array_equal(value_grad, out_grad)


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 0.1},
        slow({"training": False}),
        slow({"window": 3000}),
        slow({"relative": "bias"}),
        slow({"relative": "disentangled"}),
    ],
)
def test_a_long_row_takes_a_fraction_of_the_memory_of_its_scores(options):
    call = Call(32768, 16, 2, "float32", **options)
    passes = catalog.passes(bound(attention_xla.attend, call), call.training)
    memory = jax.jit(passes).lower(*catalog.arguments(call, rows=1)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * call.heads * call.length**2 / 16


def test_a_short_row_keeps_the_plain_program():
    call = Call(attention_xla.LONGEST_WHOLE_ROW, 16, 2, "float32", rate=0.1)
    ours, plain = (
        jax.make_jaxpr(catalog.passes(bound(module.attend, call), training=True))(*catalog.arguments(call, rows=1))
        for module in (attention_xla, attention_reference)
    )
    assert str(ours) == str(plain)
