"""Embeddings and the stack of transformer layers."""

import functools

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from bertjax.core.batch import Batch
from bertjax.core.model_config import ModelConfig
from bertjax.nn.compute import Compute
from bertjax.nn.dropout import Seed, derive, dropout
from bertjax.nn.kernels import attention_reference
from bertjax.nn.layers import activate, dense, layer_norm

Tokens = Float[Array, "rows length hidden"]
SequenceIds = Int[Array, "rows length"]


class Embeddings(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, batch: Batch) -> tuple[Tokens, Float[Array, "vocab hidden"]]:
        """The summed embeddings, and the word table, which is also the masked-LM decoder."""
        config = self.config
        init = nn.initializers.truncated_normal(config.init_std)
        words = self.param("words", init, (config.vocab_size, config.hidden_size))
        positions = self.param("positions", init, (config.max_positions, config.hidden_size))
        types = self.param("types", init, (config.type_vocab_size, config.hidden_size))
        summed = _look_up(words, batch.token_ids) + _look_up(types, batch.type_ids)
        return summed + _look_up(positions, batch.positions), words


def _look_up(table: Array, ids: Array) -> Array:
    """Traced ids cannot be checked, so one that is out of range gives NaN and never another token's vector."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)


class Attention(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens, sequence_ids: SequenceIds, seed: Seed | None) -> Tokens:
        config = self.config
        project = functools.partial(dense, config.hidden_size, config, self.compute.dtype)
        query, key, value = (project(name)(x) for name in ("query", "key", "value"))
        attend = attention_reference.attend
        if self.compute.attention != "xla":
            from bertjax.nn.kernels import attention_tpu  # Pallas is slow to import

            attend = functools.partial(attention_tpu.attend, interpret=self.compute.attention == "interpret")
        mixed = attend(query, key, value, sequence_ids, heads=config.num_heads, rate=config.attention_dropout, seed=seed)
        return project("output")(mixed)


class Mlp(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        config, dtype = self.config, self.compute.dtype
        inner = activate(dense(config.intermediate_size, config, dtype, "input")(x), config)
        return dense(config.hidden_size, config, dtype, "output")(inner)


class Layer(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens, sequence_ids: SequenceIds, seed: Seed | None) -> Tokens:
        config, compute = self.config, self.compute
        attention = Attention(config, compute, name="attention")
        sublayers = {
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
        x, words = Embeddings(config, name="embeddings")(batch)
        if config.norm_position == "post":
            x = layer_norm(config, compute, "embedding_norm")(x)
        x = dropout(x.astype(compute.dtype), config.dropout, derive(seed, config.num_layers))
        for index in range(config.num_layers):
            x = Layer(config, compute, name=f"layer_{index}")(x, batch.sequence_ids, derive(seed, index))
        if config.norm_position == "pre":
            x = layer_norm(config, compute, "final_norm")(x)
        return x, words
