"""The stack of transformer layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from bertjax.core.batch import Batch
from bertjax.core.model_config import ModelConfig
from bertjax.core.schema import Params
from bertjax.nn.compute import Compute
from bertjax.nn.dropout import Seed, derive, dropout
from bertjax.nn.embeddings import Embeddings
from bertjax.nn.layers import activate, add_bias, dense, layer_norm

Tokens = Float[Array, "rows length hidden"]
SequenceIds = Int[Array, "rows length"]


class Projection(nn.Module):
    """`nn.Dense` for queries, keys and values, whose gradients come from a kernel that XLA cannot fuse a sum into."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        size = self.config.hidden_size
        kernel = self.param("kernel", nn.initializers.normal(self.config.init_std), (size, size))
        return add_bias(x @ kernel.astype(x.dtype), self.param("bias", nn.initializers.zeros, (size,)))


class Attention(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens, sequence_ids: SequenceIds, seed: Seed | None) -> Tokens:
        config = self.config
        query, key, value = (Projection(config, name=name)(x) for name in ("query", "key", "value"))
        mixed = self.compute.attend(
            query, key, value, sequence_ids, heads=config.num_heads, rate=config.attention_dropout, seed=seed
        )
        return dense(config.hidden_size, config, self.compute.dtype, "output")(mixed)


class Mlp(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        config, dtype = self.config, self.compute.dtype
        inner = activate(dense(config.intermediate_size, config, dtype, "input")(x), config.activation)
        return dense(config.hidden_size, config, dtype, "output")(inner)


class Layer(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens, sequence_ids: SequenceIds, seed: Seed | None) -> Tokens:
        config, compute = self.config, self.compute
        attention = Attention(config, compute, name="attention")
        sublayers: dict[str, Callable[[Tokens], Tokens]] = {
            "attention": functools.partial(attention, sequence_ids=sequence_ids, seed=derive(seed, 2)),
            "mlp": Mlp(config, compute, name="mlp"),
        }
        for index, (name, sublayer) in enumerate(sublayers.items()):
            norm = layer_norm(config, compute, f"{name}_norm")
            drop = functools.partial(dropout, rate=config.dropout, seed=derive(seed, index))
            x = norm(x + drop(sublayer(x))) if config.norm_position == "post" else x + drop(sublayer(norm(x)))
        return x


class Encoder(nn.Module):
    config: ModelConfig
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, batch: Batch, seed: Seed | None = None) -> tuple[Tokens, Float[Array, "vocab hidden"]]:
        """The last hidden state, and the word table."""
        config, compute = self.config, self.compute
        x, words = Embeddings(config, compute, name="embeddings")(batch)
        if config.norm_position == "post":
            x = layer_norm(config, compute, "embedding_norm")(x)
        x = dropout(x, config.dropout, derive(seed, config.num_layers))
        x = self._run_layers(x, batch.sequence_ids, seed)
        if config.norm_position == "pre":
            x = layer_norm(config, compute, "final_norm")(x)
        return x, words

    @nn.nowrap
    def _run_layers(self, x: Tokens, sequence_ids: SequenceIds, seed: Seed | None) -> Tokens:
        names = [f"layer_{index}" for index in range(self.config.num_layers)]
        if self.is_initializing():
            for name in names:
                Layer(self.config, self.compute, name=name)(x, sequence_ids, None)
        layer, layers = (
            Layer(self.config, self.compute, parent=None),
            [self.variables["params"][name] for name in names],
        )

        @jax.jit  # traced once, however many layers there are
        def run(x: Tokens, params: Params, index: Array | int) -> Any:
            return layer.apply({"params": params}, x, sequence_ids, derive(seed, index))

        if self.compute.scan and layers:
            # Always with remat: on a TPU, stacking a layer's activations costs more than computing them again.
            step = jax.checkpoint(run, prevent_cse=False)
            # Stacked only here, so that scanning changes no file and no optimizer state.
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
            return jax.lax.scan(lambda x, one: (step(x, *one), None), x, (stacked, jnp.arange(len(layers))))[0]
        for index, params in enumerate(layers):
            x = (jax.checkpoint(run) if self.compute.remat else run)(x, params, index)
        return x
