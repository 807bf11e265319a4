"""Mosaic, the compiler of TPU kernels, accepts every kernel, and their counts of operations stay within bounds.

Only an old jaxlib holds its passes, so `.ci/versions` runs this file.
"""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.tpu import counting, mosaic
from benchmarks.tpu.kernel_counts import base_call, chosen_for, counts_of
from tests.support.kernel_calls import TPU_KERNELS, served_calls

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not mosaic.HAS_PASSES, reason=mosaic.NO_PASSES)]


def lay_out(kernels, generation):
    for kernel in kernels:
        with mosaic.in_registers(kernel, generation):
            pass


@pytest.mark.parametrize("name", TPU_KERNELS)
def test_it_passes_for_each_generation_at_the_shapes_of_every_config_and_family(name):
    calls = [call for serving, call in served_calls() if serving == name]
    refused = []
    for call in calls:
        kernels = None
        for generation in mosaic.DEVICE_KINDS:
            if kernels is None or (call.rate and generation == 5):  # only a v4 has another rule for dropout
                kernels = mosaic.kernels_in(mosaic.trace(name, call, generation, rows=2))
            assert len(kernels) >= 1 + call.training
            try:
                lay_out(kernels, generation)
            except mosaic.Refused as error:
                refused.append(f"v{generation}, {call}: {error}")
    assert calls and not refused, "\n".join(refused)


def test_a_bad_kernel_is_refused_though_it_lowers_for_a_tpu():
    def reshaping(shape):
        def kernel(x, out):
            out[...] = x[...].reshape(shape)

        call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(shape, "float32"))
        return mosaic.kernels_in(jax.jit(call).trace(jax.ShapeDtypeStruct((16, 384), "float32")))

    lay_out(reshaping((2, 8, 384)), 5)
    splits_lanes = reshaping((16, 4, 96))
    with pytest.raises(mosaic.Refused, match="shape cast"):
        lay_out(splits_lanes, 5)


def test_an_operation_counts_as_often_as_it_is_reached_and_a_block_as_often_as_it_changes():
    def kernel(trips, x, out):
        @pl.when(pl.program_id(0) % 2 == 0)
        def on_even_steps():
            out[...] = jnp.exp(x[...])

        @pl.loop(0, trips[pl.program_id(0)])
        def repeatedly(_):
            out[...] = jnp.tanh(out[...])

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(6,),
        in_specs=[pl.BlockSpec((16, 128), lambda step, trips: (step // 3, 0))],
        out_specs=pl.BlockSpec((16, 128), lambda step, trips: (step, 0)),
    )
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((96, 128), "float32"), grid_spec=grid)
    shapes = jax.ShapeDtypeStruct((6,), "int32"), jax.ShapeDtypeStruct((32, 128), "float32")
    counts = counting.count(jax.jit(lambda ones, x: call(ones.cumsum(), x)).trace(*shapes))
    registers = 2
    assert (counts.grid_steps, counts.bytes_moved) == (6, (2 + 6) * registers * 4096)
    assert (counts.operations["math.exp"], counts.operations["math.tanh"]) == (3 * registers, 21 * registers)


@pytest.mark.parametrize(
    ("call", "million_operations", "megabytes"),
    [
        (base_call(512, window=64), 1.4, 160),
        (base_call(512, window=64)._replace(relative="rotary"), 1.4, 160),
        (base_call(1024, window=64), 1.6, 280),
        (base_call(8192, window=64), 1.9, 300),
        (base_call(1024), 2.9, 360),
        (base_call(2048), 4.6, 360),
        # BERT's, as they were when the TPU compiler made its estimates.
        (base_call(128, rate=0.1), 0.585, 154),
        (base_call(512, rate=0.1), 1.5, 154),
        (base_call(512), 1.145, 154),
    ],
    ids=lambda value: (
        f"{value.length}-{value.window}-{value.rate}-{value.relative}" if isinstance(value, tuple) else ""
    ),
)
def test_what_auto_takes_stays_within_its_counts(call, million_operations, megabytes):
    counts = counts_of(chosen_for(call), call)
    operations, bytes_moved = counts.operations.total(), counts.bytes_moved
    assert operations <= million_operations * 1e6 and bytes_moved <= megabytes * 1e6
