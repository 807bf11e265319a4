"""The kernels' need of a TPU core's vector memory."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bertjax.nn.kernels import vmem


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
