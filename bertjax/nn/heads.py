"""What turns hidden states into pooled vectors and logits."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from bertjax.core.batch import Batch, Outputs
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.schema import Head
from bertjax.nn.compute import Compute
from bertjax.nn.dropout import Seed, derive, dropout
from bertjax.nn.layers import activate, add_bias, dense, gather, layer_norm
from bertjax.nn.pooling import activate_pooled, normalize, pool
from bertjax.nn.textcnn import TextCnn


class MaskedLm(nn.Module):
    config: ModelConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows masked hidden"], words: Float[Array, "vocab hidden"]
    ) -> Float[Array, "rows masked vocab"]:
        config, dtype = self.config, self.compute.dtype
        x = dense(config.hidden_size, config, dtype, "transform")(x)
        x = activate(x, config.masked_lm_activation or config.activation)
        x = layer_norm(config, self.compute, "norm")(x)
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        # Rounded to the compute dtype first, so that a training step never stores float32 logits.
        return add_bias(x @ words.astype(dtype).T, bias).astype(jnp.float32)


class Heads(nn.Module):
    config: ModelConfig
    heads: tuple[Head, ...]
    compute: Compute = Compute()
    pooling: Pooling = Pooling()

    @nn.compact
    def __call__(
        self,
        hidden: Float[Array, "rows length hidden"],
        words: Float[Array, "vocab hidden"],
        batch: Batch,
        seed: Seed | None = None,
    ) -> Outputs:
        config, sizes = self.config, dict(self.heads)
        pooled = logits = nsp_logits = start_logits = end_logits = None

        def score(name: str, outputs: int, x: Array) -> Array:
            return dense(outputs, config, "float32", name)(dropout(x, config.classifier_dropout, seed))

        if "pooler" in sizes:
            if config.pooler == "textcnn":
                pooled = TextCnn(config, self.compute, name="pooler")(hidden, batch, derive(seed, 0))
            else:
                pooled = dense(config.hidden_size, config, self.compute.dtype, "pooler")(gather(hidden, batch.starts))
            pooled = activate_pooled(pooled.astype(jnp.float32), config.pooler_activation)
            if "next_sentence" in sizes:
                nsp_logits = dense(2, config, "float32", "next_sentence")(pooled)
            if "classifier" in sizes:
                logits = score("classifier", sizes["classifier"], pooled)
            elif "choice" in sizes:
                logits = score("choice", 1, pooled)
        if "tagger" in sizes and logits is None:
            logits = score("tagger", sizes["tagger"], hidden)
        if "masked_lm" in sizes and logits is None:
            masked = hidden if batch.masked_positions is None else gather(hidden, batch.masked_positions)
            logits = MaskedLm(config, self.compute, name="masked_lm")(masked, words)
        if "span" in sizes:
            start_logits, end_logits = jnp.unstack(dense(2, config, "float32", "span")(hidden), axis=-1)
        hidden = hidden.astype(jnp.float32)
        return Outputs(hidden, pooled, logits, nsp_logits, start_logits, end_logits, self._embed(hidden, batch))

    @nn.nowrap
    @jax.default_matmul_precision("highest")
    def _embed(self, hidden: Float[Array, "rows length hidden"], batch: Batch) -> Float[Array, "rows *slots width"]:
        vectors = pool(hidden, batch, self.pooling.mode)
        if width := dict(self.heads).get("projection"):  # sentence-transformers' dense layer
            vectors = dense(width, self.config, "float32", "projection")(vectors)
            vectors = activate_pooled(vectors, self.pooling.activation)
        return normalize(vectors) if self.pooling.normalize else vectors
