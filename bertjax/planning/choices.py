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
"""The largest forward call that is tried holds this many times the default's tokens."""
_BLOCKS = (128, 256, 512, 1024)
# A scan always recomputes, so there is no fourth way.
_WAYS_TO_RUN_LAYERS = (
    {"compute.remat": False, "compute.scan": False},
    {"compute.remat": True, "compute.scan": False},
    {"compute.remat": True, "compute.scan": True},
)


def for_training(config: RunConfig, mesh: Mesh, architecture: ModelConfig, length: int) -> tuple[Keys, list[Choice]]:
    """Return the config's own values for a training step, and the choices to try on them."""
    start = _values_in(config, "compute.attention", "compute.attention_block", "compute.remat", "compute.scan")
    start["compute.remat"] |= config.compute.scan
    kernels = _usable_kernels(config, mesh, architecture, length, training=True)
    choices: list[Choice] = [
        _kernel_choice(mesh, kernels),
        lambda _: _WAYS_TO_RUN_LAYERS,
        _block_choice(kernels, length),
    ]
    if config.train.parallel == "pmap":
        return start, choices
    if mesh.size > 1 and first_device(mesh).platform == "tpu":
        start["train.overlap"] = config.train.overlap
        choices.insert(1, _choice_of("train.overlap", *overlap.FLAGS))
    if mesh.shape[SHARD] > 1:
        start["train.sharding"] = "fsdp" if config.train.sharding == "auto" else config.train.sharding
        choices.insert(1, _choice_of("train.sharding", "replicated", "optimizer", "fsdp"))
    return start, choices


def for_inference(config: RunConfig, mesh: Mesh, architecture: ModelConfig, length: int) -> tuple[Keys, list[Choice]]:
    """Return the config's own values for a forward pass, and the choices to try on them."""
    start = _values_in(config, "compute.attention", "compute.attention_block", "compute.scan")
    default = grid_for(mesh).eval_tokens // mesh.size
    start["compute.tokens_per_call"] = config.compute.tokens_per_call or default
    sizes = [size for size in (default, 2 * default, default // 2, LARGEST_CALL * default) if size >= length]
    kernels = _usable_kernels(config, mesh, architecture, length, training=False)
    return start, [
        _kernel_choice(mesh, kernels),
        _choice_of("compute.tokens_per_call", *sizes),
        _choice_of("compute.scan", False, True),
        _block_choice(kernels, length),
    ]


def with_keys(config: RunConfig, keys: Keys) -> RunConfig:
    """Return the config with these dotted keys changed."""
    for key, value in keys.items():
        section_name, name = key.split(".")
        section = dataclasses.replace(getattr(config, section_name), **{name: value})
        config = dataclasses.replace(config, **{section_name: section})
    return config


def _values_in(config: RunConfig, *keys: str) -> dict[str, Any]:
    values = config.dotted()
    return {key: values[key] for key in keys}


def _choice_of(key: str, *values: Any) -> Choice:
    return lambda _: [{key: value} for value in values]


def _usable_kernels(
    config: RunConfig, mesh: Mesh, architecture: ModelConfig, length: int, training: bool
) -> list[Name]:
    """Return the TPU kernels that take these rows, and XLA's attention. Elsewhere they would only be interpreted."""
    if first_device(mesh).platform != "tpu":
        return ["xla"]
    dtype = "bfloat16" if config.compute.dtype == "auto" else config.compute.dtype
    return kernels_for(Compute(dtype, "pallas", training=training), architecture, length)


def _kernel_choice(mesh: Mesh, kernels: list[Name]) -> Choice:
    """Return the choice of `compute.attention` among these kernels."""
    settings: list[str] = list(kernels)
    if settings[0] in ("short", "blocks"):  # the first of our own kernels goes by the name "pallas"
        settings[0] = "pallas"
    if first_device(mesh).platform == "gpu":  # which gets cuDNN's kernel through "auto"
        settings.insert(0, "auto")

    def changes(best: Keys) -> list[Keys]:
        others = settings[1:] if best["compute.attention"] == "auto" else settings  # "auto" takes the first
        return [{"compute.attention": name, "compute.attention_block": None} for name in others]

    return changes


def _block_choice(kernels: list[Name], length: int) -> Choice:
    """Return the choice of `compute.attention_block`, which is empty unless the best kernel has blocks."""

    def changes(best: Keys) -> list[Keys]:
        setting = best["compute.attention"]
        kernel = kernels[0] if setting in ("auto", "pallas") else setting
        if kernel not in kernels or kernel not in ("blocks", "splash"):
            return []
        return [{"compute.attention_block": block} for block in _BLOCKS if block <= length]

    return changes
