"""The whole model: an encoder and any heads."""

import contextlib

import jax
from flax import linen as nn

from bertjax.core.batch import Batch, Outputs
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.schema import Head
from bertjax.nn.compute import Compute
from bertjax.nn.dropout import Seed, derive
from bertjax.nn.encoder import Encoder
from bertjax.nn.heads import Heads


class Bert(nn.Module):
    config: ModelConfig
    heads: tuple[Head, ...] = ()
    compute: Compute = Compute()
    pooling: Pooling = Pooling()

    @nn.compact
    def __call__(self, batch: Batch, seed: Seed | None = None) -> Outputs:
        """Dropout is on when there is a seed."""
        # By default a TPU or GPU rounds float32 matmul inputs to fewer bits.
        is_exact = self.compute.dtype == "float32"
        with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
            hidden, words = Encoder(self.config, self.compute, name="encoder")(batch, derive(seed, 0))
            heads = Heads(self.config, self.heads, self.compute, self.pooling, name="heads")
            return heads(hidden, words, batch, derive(seed, 1))
