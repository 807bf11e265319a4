"""What turns hidden states into pooled vectors and logits."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from bertjax.core.batch import Batch, Outputs
from bertjax.core.model_config import ModelConfig
from bertjax.core.schema import Head
from bertjax.nn.compute import Compute
from bertjax.nn.dropout import Seed, dropout
from bertjax.nn.layers import activate, dense, gather, layer_norm


class MaskedLm(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows masked hidden"], words: Float[Array, "vocab hidden"]
    ) -> Float[Array, "rows masked vocab"]:
        config, dtype = self.config, self.compute.dtype
        x = activate(dense(config.hidden_size, config, dtype, "transform")(x), config.activation)
        x = layer_norm(config, self.compute, "norm")(x)
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return jnp.einsum("...h,vh->...v", x, words.astype(dtype), preferred_element_type=jnp.float32) + bias


class Heads(nn.Module):
    config: ModelConfig
    heads: tuple[Head, ...]
    compute: Compute = Compute()

    @nn.compact
    def __call__(
        self,
        hidden: Float[Array, "rows length hidden"],
        words: Float[Array, "vocab hidden"],
        batch: Batch,
        seed: Seed | None = None,
    ) -> Outputs:
        config, sizes = self.config, dict(self.heads)
        pooled = logits = nsp_logits = None
        if "pooler" in sizes:
            first_tokens = gather(hidden, batch.starts)
            pooled = jnp.tanh(
                dense(config.hidden_size, config, self.compute.dtype, "pooler")(first_tokens).astype(jnp.float32)
            )
            if "next_sentence" in sizes:
                nsp_logits = dense(2, config, "float32", "next_sentence")(pooled)
            if "classifier" in sizes:
                classifier = dense(sizes["classifier"], config, "float32", "classifier")
                logits = classifier(dropout(pooled, config.classifier_dropout, seed))
        if "masked_lm" in sizes and logits is None:
            masked = hidden if batch.masked_positions is None else gather(hidden, batch.masked_positions)
            logits = MaskedLm(config, self.compute, name="masked_lm")(masked, words)
        return Outputs(hidden.astype(jnp.float32), pooled, logits, nsp_logits)
