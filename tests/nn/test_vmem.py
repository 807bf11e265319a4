"""The kernels' need of a TPU core's vector memory."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bertjax.nn.kernels import check, vmem
from bertjax.nn.kernels.catalog import Call
from bertjax.planning.chips import CHIPS
from bertjax.planning.kernel_schedule import equations


@pytest.mark.parametrize(
    ("shape", "dtype", "registers"),
    [((8, 128), "float32", 1), ((1, 129), "int32", 2), ((17, 64), "bfloat16", 2), ((3, 9, 128), "float32", 6)],
)
def test_a_buffer_takes_whole_registers(shape, dtype, registers):
    assert vmem.buffer_bytes(shape, dtype) == registers * 4096


def test_a_traced_kernel_needs_its_blocks_twice_its_scratch_and_room_for_its_scores():
    def kernel(x, out, scratch):
        @pl.when(pl.program_id(0) == 0)
        def multiply():
            out[...] = jnp.dot(x[...], x[...].T, preferred_element_type=jnp.float32)

    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((256, 256), "float32"),
        grid=(4,),
        in_specs=[pl.BlockSpec((None, 256, 128), lambda row: (row, 0, 0))],
        scratch_shapes=[pltpu.VMEM((8, 128), "float32")],
    )
    jaxpr = jax.make_jaxpr(jax.jit(call))(jax.ShapeDtypeStruct((4, 256, 128), "bfloat16"))
    assert vmem.traced_needs(jaxpr) == [2 * (256 * 128 * 2 + 256 * 256 * 4) + 4096 + 6 * 256 * 256 * 4]


def needs_and_limits(call, name="blocks"):
    jaxpr = check.trace(name, call, jax.devices()[0], rows=1).jaxpr
    # Read as text, since versions of JAX keep the compiler's parameters in different containers.
    parameters = str([one.params["compiler_params"] for one in equations(jaxpr, "pallas_call")])
    limits = re.findall(r"vmem_limit_bytes=(\w+)", parameters)
    return vmem.traced_needs(jaxpr), [None if limit == "None" else int(limit) for limit in limits]


def assert_fits_every_chip(call, name="blocks"):
    needs, limits = needs_and_limits(call, name)
    assert set(limits) == {None}
    for chip in CHIPS:
        assert max(needs) <= vmem.CAPACITY[chip], (chip, call)


@pytest.mark.parametrize(
    "call", [Call(8192, 1024, 8, "float32", window=64), Call(8192, 768, 12, "float32"), Call(4096, 1024, 8, "bfloat16")]
)
def test_the_kernel_by_blocks_fits_every_chip_where_its_buffers_are_largest(call):
    assert_fits_every_chip(call)


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "heads"), [(384, 12), (768, 12), (1024, 16)])
def test_the_kernel_by_blocks_fits_every_chip_at_the_models_sizes(hidden, heads):
    for length, window in itertools.product([1024, 8192], [None, 64]):
        assert_fits_every_chip(Call(length, hidden, heads, "bfloat16", window=window))


def test_splash_fits_every_chip_with_its_largest_default_block():
    assert_fits_every_chip(Call(8192, 128, 1, "float32"), "splash")


def test_a_longer_row_asks_for_what_it_needs():
    needs, limits = needs_and_limits(Call(32768, 128, 1, "bfloat16"))
    assert limits[0] is None
    assert vmem.CAPACITY["v4"] < needs[1] <= limits[1] <= vmem.CAPACITY["v5p"]
