"""Fresh weights. Each tensor depends only on the seed and its own name, so adding a head changes no other."""

import math
import zlib

import numpy as np

from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import InitScheme
from bertjax.core.schema import Head, Params, Spec, flatten, schema, unflatten


def fill_missing(
    params: Params, config: ModelConfig, heads: tuple[Head, ...], seed: int, scheme: InitScheme = "plain"
) -> Params:
    """`params`, and fresh values for whatever it lacks of the encoder and `heads`."""
    flat = flatten(params)
    for name, spec in schema(config, heads).items():
        if name not in flat:
            # Two sublayers a layer add to the residual stream; this keeps its variance the same at any depth.
            is_scaled = scheme == "depth_scaled" and name.endswith(("attention/output/kernel", "mlp/output/kernel"))
            std = config.init_std / math.sqrt(2 * config.num_layers) if is_scaled else config.init_std
            flat[name] = _fresh(spec, std, np.random.default_rng([seed, zlib.crc32(name.encode())]))
    return unflatten(flat)


def _fresh(spec: Spec, std: float, rng: np.random.Generator) -> np.ndarray:
    if spec.role in ("scale", "bias"):
        return np.full(spec.shape, spec.role == "scale", np.float32)
    values = rng.standard_normal(math.prod(spec.shape), np.float32)
    outliers = np.flatnonzero(np.abs(values) > 2)
    while outliers.size:  # a normal truncated at two deviations, as in Google's BERT
        values[outliers] = rng.standard_normal(outliers.size, np.float32)
        outliers = outliers[np.abs(values[outliers]) > 2]
    return (values * np.float32(std)).reshape(spec.shape)
