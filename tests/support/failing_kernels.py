"""Stand-ins for the TPU kernels, which the CPU's compiler really refuses when they are told to fail."""

import contextlib
from unittest import mock

import jax

from bertjax.nn import compute
from bertjax.nn.kernels import catalog


@contextlib.contextmanager
def kernels_that_fail(fails, fails_check=lambda name: False):
    """`auto` then takes the TPU's kernels, and each is XLA's attention unless `fails(name, call)`.

    Gives the name, row length and `training` of each one that is traced.
    """
    traced, bind = [], catalog.bind

    def stand_in(name, call, *others, **options):
        traced.append((name, call.length, call.training))
        attend = bind("xla", call, *others, **options)

        def refused(query, key, value, ids, **options):
            ids = jax.ffi.ffi_call(f"no_{name}_kernel", jax.ShapeDtypeStruct(ids.shape, ids.dtype))(ids)
            return attend(query, key, value, ids, **options)

        return refused if name != "xla" and fails(name, call) else attend

    def clear_caches():
        compute.choose_compute.cache_clear()
        compute.kernel_for.cache_clear()

    clear_caches()
    with (
        mock.patch.object(catalog, "bind", stand_in),
        mock.patch.object(catalog, "obstacle", return_value=None),
        mock.patch.object(compute.check, "problem", lambda name, *_: "it is wrong" if fails_check(name) else None),
        mock.patch.object(
            compute, "_attention_for", lambda settings, *_: "xla" if settings.attention == "xla" else "pallas"
        ),
    ):
        try:
            yield traced
        finally:
            clear_caches()
