"""The settings that change a run's speed and, beyond rounding, not its results. The likeliest gains come first."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig
from bertjax.nn.compute import Compute, kernels_for
from bertjax.nn.kernels.catalog import Name
from bertjax.parallel import overlap
from bertjax.parallel.mesh import SHARD, first_device, grid_for
from bertjax.planning.tuning import Choice, Keys

LARGEST_CALL = 4
"""As a multiple of the default"""
_BLOCKS = (128, 256, 512, 1024)


def for_training(run: RunConfig, mesh: Mesh, config: ModelConfig, length: int) -> tuple[Keys, list[Choice]]:
    """The config's own values, and the choices."""
    start = _own(run, "compute.attention", "compute.attention_block", "compute.remat", "compute.scan")
    ways = (False, False), (True, False), (True, True)  # a scan always recomputes
    layers = [{"compute.remat": remat, "compute.scan": scan} for remat, scan in ways]
    start["compute.remat"] |= run.compute.scan
    serving = _serving(run, mesh, config, length, training=True)
    choices: list[Choice] = [_kernels(mesh, serving), lambda _: layers, _blocks(serving, length)]
    if mesh.size > 1 and first_device(mesh).platform == "tpu" and run.train.parallel != "pmap":
        start["train.overlap"] = run.train.overlap
        choices.insert(1, _each("train.overlap", *overlap.FLAGS))
    if mesh.shape[SHARD] > 1 and run.train.parallel != "pmap":
        start["train.sharding"] = "fsdp" if run.train.sharding == "auto" else run.train.sharding
        choices.insert(1, _each("train.sharding", "replicated", "optimizer", "fsdp"))
    return start, choices


def for_inference(run: RunConfig, mesh: Mesh, config: ModelConfig, length: int) -> tuple[Keys, list[Choice]]:
    start = _own(run, "compute.attention", "compute.attention_block", "compute.scan")
    usual = grid_for(mesh).sweep_tokens // mesh.size
    start["compute.tokens_per_call"] = run.compute.tokens_per_call or usual
    sizes = [size for size in (usual, 2 * usual, usual // 2, LARGEST_CALL * usual) if size >= length]
    calls, scanning = _each("compute.tokens_per_call", *sizes), _each("compute.scan", False, True)
    serving = _serving(run, mesh, config, length, training=False)
    return start, [_kernels(mesh, serving), calls, scanning, _blocks(serving, length)]


def with_keys(run: RunConfig, keys: Keys) -> RunConfig:
    for key, value in keys.items():
        section, name = key.split(".")
        run = dataclasses.replace(run, **{section: dataclasses.replace(getattr(run, section), **{name: value})})
    return run


def _own(run: RunConfig, *keys: str) -> dict[str, Any]:
    return {key: run.dotted()[key] for key in keys}


def _each(key: str, *values: Any) -> Choice:
    return lambda _: [{key: value} for value in values]


def _serving(run: RunConfig, mesh: Mesh, config: ModelConfig, length: int, training: bool) -> list[Name]:
    """The TPU kernels that take these rows, and XLA's attention. Elsewhere they would only be interpreted."""
    if first_device(mesh).platform != "tpu":
        return ["xla"]
    dtype = "bfloat16" if run.compute.dtype == "auto" else run.compute.dtype
    return kernels_for(Compute(dtype, "pallas", training=training), config, length)


def _kernels(mesh: Mesh, serving: list[Name]) -> Choice:
    """The first of our own kernels goes by the name "pallas", and "auto" is how a GPU gets cuDNN's."""
    settings: list[str] = list(serving)
    if settings[0] in ("short", "blocks"):
        settings[0] = "pallas"
    if first_device(mesh).platform == "gpu":
        settings.insert(0, "auto")

    def changes(best: Keys) -> list[Keys]:
        others = settings[1:] if best["compute.attention"] == "auto" else settings  # "auto" takes the first
        return [{"compute.attention": name, "compute.attention_block": None} for name in others]

    return changes


def _blocks(serving: list[Name], length: int) -> Choice:
    def changes(best: Keys) -> list[Keys]:
        setting = best["compute.attention"]
        kernel = serving[0] if setting in ("auto", "pallas") else setting
        if kernel not in serving or kernel not in ("blocks", "splash"):
            return []
        return [{"compute.attention_block": block} for block in _BLOCKS if block <= length]

    return changes
