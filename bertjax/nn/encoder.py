"""The stack of transformer layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from bertjax.core.batch import Array, Batch
from bertjax.core.model_config import ModelConfig
from bertjax.core.schema import Params
from bertjax.nn.compute import Compute
from bertjax.nn.dropout import Seed, derive, dropout, seed_for
from bertjax.nn.embeddings import Embeddings
from bertjax.nn.inputs import as_batch
from bertjax.nn.kernels.attention_reference import SequenceIds, Tokens, attention_weights
from bertjax.nn.layers import activate, add_bias, dense, layer_norm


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
        config, compute = self.config, self.compute
        query = Projection(config, name="query")(x)
        key = Projection(config, name="key")(x)
        value = Projection(config, name="value")(x)
        options: dict[str, Any] = {"heads": config.num_heads, "rate": config.attention_dropout, "seed": seed}
        if self.is_mutable_collection("intermediates"):  # a fused kernel never holds the weights
            weights = attention_weights(query, key, sequence_ids, mask_rule=compute.mask_rule, **options)
            self.sow("intermediates", "weights", weights)
        mixed = compute.attend(query, key, value, sequence_ids, **options)
        return dense(config.hidden_size, config, compute.dtype, "output")(mixed)


class Mlp(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        config, dtype = self.config, self.compute.dtype
        x = dense(config.intermediate_size, config, dtype, "input")(x)
        x = activate(x, config.activation)
        return dense(config.hidden_size, config, dtype, "output")(x)


class Layer(nn.Module):
    """One transformer layer, with the submodules `attention`, `attention_norm`, `mlp` and `mlp_norm`.

    It is called with hidden states and an attention mask, or a packed batch's `sequence_ids`.

    Args:
        config: The architecture.
        compute: The dtype and the attention kernel.

    Returns:
        When called: hidden states, `[rows, length, hidden]`.

    Example:
        >>> layer, params = bertjax.nn.Layer(model.config), model.params["encoder"]["layer_0"]
        >>> layer.apply({"params": params}, jnp.ones((1, 3, model.config.hidden_size)), jnp.ones((1, 3), int)).shape
        (1, 3, 16)
    """

    config: ModelConfig
    compute: Compute = Compute()

    @nn.compact
    def __call__(
        self, x: Tokens, sequence_ids: SequenceIds, seed: Seed | None = None, *, deterministic: bool = True
    ) -> Tokens:
        config, compute, seed = self.config, self.compute, seed_for(self, deterministic, seed)
        attention = Attention(config, compute, name="attention")
        attention_norm = layer_norm(config, compute, "attention_norm")
        mlp = Mlp(config, compute, name="mlp")
        mlp_norm = layer_norm(config, compute, "mlp_norm")

        if config.norm_position == "post":
            y = attention(x, sequence_ids, derive(seed, 2))
            x = attention_norm(x + dropout(y, config.dropout, derive(seed, 0)))
            y = mlp(x)
            return mlp_norm(x + dropout(y, config.dropout, derive(seed, 1)))

        y = attention(attention_norm(x), sequence_ids, derive(seed, 2))
        x = x + dropout(y, config.dropout, derive(seed, 0))
        y = mlp(mlp_norm(x))
        return x + dropout(y, config.dropout, derive(seed, 1))


class Encoder(nn.Module):
    """The embeddings and the layers, `layer_0` and up. Its parameters are `model.params["encoder"]`.

    It sows `hidden_states` into "intermediates", and each layer's `attention` its `weights`.

    Args:
        config: The architecture.
        compute: The dtype and the attention kernel; float32 and XLA's by default.
        trace_once: Run all layers as one jitted function, which compiles sooner but hides from `intercept_methods`.

    Returns:
        When called: the last hidden state, `[rows, length, hidden]`.

    Example:
        >>> encoder = bertjax.nn.Encoder(model.config)
        >>> encoder.apply({"params": model.params["encoder"]}, **model.tokenize(["my card"])).shape
        (1, 4, 16)
    """

    config: ModelConfig
    compute: Compute = Compute()
    trace_once: bool = False

    @nn.compact
    def __call__(
        self,
        input_ids: Array | Batch = None,
        attention_mask: Array = None,
        token_type_ids: Array = None,
        position_ids: Array = None,
        *,
        inputs_embeds: Array = None,
        deterministic: bool = True,
        seed: Seed | None = None,
    ) -> Tokens:
        """The last hidden state, for the arrays that a `Model` is called with, or for a packed `Batch`.

        Unless `deterministic`, dropout draws from the "dropout" stream. A uint32 `seed` turns it on too.
        """
        config, compute, seed = self.config, self.compute, seed_for(self, deterministic, seed)
        batch, given = as_batch(config, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        with compute.precision():
            x = Embeddings(config, compute, name="embeddings")(batch, **given)
            if config.norm_position == "post":
                x = layer_norm(config, compute, "embedding_norm")(x)
            x = dropout(x, config.dropout, derive(seed, config.num_layers))
            x = self._layers(x, batch.sequence_ids, seed)
            if config.norm_position == "pre":
                x = layer_norm(config, compute, "final_norm")(x)
        self.sow("intermediates", "hidden_states", x)
        return x

    @nn.nowrap
    def _layers(self, x: Tokens, sequence_ids: SequenceIds, seed: Seed | None) -> Tokens:
        config, compute = self.config, self.compute
        is_watched = self.is_initializing() or self.is_mutable_collection("intermediates")
        if (self.trace_once or compute.scan) and config.num_layers and not is_watched:
            params = [self.variables["params"][f"layer_{index}"] for index in range(config.num_layers)]
            return _traced_once(Layer(config, compute, parent=None), params, x, sequence_ids, seed)

        layer = nn.remat(Layer) if compute.remat else Layer
        for index in range(config.num_layers):
            self.sow("intermediates", "hidden_states", x)
            x = layer(config, compute, name=f"layer_{index}")(x, sequence_ids, derive(seed, index))
        return x


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _traced_once(layer: Layer, layers: list[Params], x: Tokens, sequence_ids: SequenceIds, seed: Seed | None) -> Tokens:
    @jax.jit
    def run(x: Tokens, params: Params, index: Array) -> Any:
        return layer.apply({"params": params}, x, sequence_ids, derive(seed, index))

    if layer.compute.scan:
        # Always with remat: on a TPU, stacking a layer's activations costs more than computing them again.
        step = jax.checkpoint(run, prevent_cse=False)
        # Stacked only here, so that scanning changes no file and no optimizer state.
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        return jax.lax.scan(lambda x, one: (step(x, *one), None), x, (stacked, jnp.arange(len(layers))))[0]
    for index, params in enumerate(layers):
        x = (jax.checkpoint(run) if layer.compute.remat else run)(x, params, index)
    return x
