"""The TPU compiler's flags for running collectives beside compute, in the groups in which MaxText uses them.

They are given for one program, and not through `LIBTPU_INIT_ARGS`, so that one process can try them all.
"""

from jax.sharding import Mesh

from bertjax.parallel.mesh import first_device

_COMMON = {
    "xla_tpu_overlap_compute_collective_tc": "true",
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_FUSED = _COMMON | {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
FLAGS: dict[str, dict[str, str]] = {
    "default": {},
    "all_gather": {
        **_FUSED,
        "xla_enable_async_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    },
    "all_reduce": {
        **_FUSED,
        "xla_enable_async_all_reduce": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_reduce": "true",
    },
    # For chips whose compiler refuses to fuse collectives, as a v5p's does.
    "unfused": {
        **_COMMON,
        "xla_enable_async_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion": "false",
    },
}


def compiler_options(mesh: Mesh, overlap: str) -> dict[str, str]:
    """Return the flags for a value of `train.overlap`. No other device's compiler knows them."""
    return FLAGS[overlap] if first_device(mesh).platform == "tpu" else {}
