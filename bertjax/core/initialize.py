"""Fresh weights. Each tensor depends only on the seed and its own name, so adding a head changes no other."""

import math
import zlib

import numpy as np

from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import InitScheme
from bertjax.core.schema import Heads, Params, Spec, flatten, schema, unflatten


def fill_missing(params: Params, config: ModelConfig, heads: Heads, seed: int, scheme: InitScheme = "plain") -> Params:
    """Return `params` with fresh values for whatever it lacks of the encoder and `heads`."""
    flat = flatten(params)
    for name, spec in schema(config, heads).items():
        if name not in flat:
            std = config.init_std * _gain(name, config, scheme)
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            flat[name] = _fresh(spec, std, rng)
    return unflatten(flat)


def inherited_transform(saved: Params, config: ModelConfig, heads: Heads) -> Params:
    """Return the saved transform and norm for each fresh head, in a model whose heads all start with those."""
    trained = [head for head in saved.values() if "transform" in head]
    if config.head_transform != "all" or config.embedding_size or not trained:
        return {}
    layers = {name: trained[0][name] for name in ("transform", "norm")}
    return {head.name: layers for head in heads if f"heads/{head.name}/transform/kernel" in schema(config, (head,))}


def _gain(name: str, config: ModelConfig, scheme: InitScheme) -> float:
    """Return the factor on `init_std` for this tensor."""
    if scheme == "depth_scaled" and name.endswith(("attention/output/kernel", "mlp/output/kernel")):
        # Two sublayers a layer add to the residual stream; this keeps its variance the same at any depth.
        return 1 / math.sqrt(2 * config.num_layers)
    if name == "heads/classifier/kernel":
        # `init_std` suits BERT-base's width. A narrower model would start with flatter logits, and learn more slowly.
        return math.sqrt(max(ModelConfig.hidden_size / config.hidden_size, 1))
    return 1


def _fresh(spec: Spec, std: float, rng: np.random.Generator) -> np.ndarray:
    if spec.role == "scale":
        return np.ones(spec.shape, np.float32)
    if spec.role == "bias":
        return np.zeros(spec.shape, np.float32)
    return rng.standard_normal(spec.shape, np.float32) * np.float32(std)
