"""Token ids to vectors."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from bertjax.core.batch import Batch
from bertjax.core.model_config import ModelConfig


class Embeddings(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, batch: Batch) -> tuple[Float[Array, "rows length hidden"], Float[Array, "vocab hidden"]]:
        """The summed embeddings, and the word table, which is also the masked-LM decoder."""
        config = self.config
        init = nn.initializers.normal(config.init_std)
        words = self.param("words", init, (config.vocab_size, config.hidden_size))
        positions = self.param("positions", init, (config.max_positions, config.hidden_size))
        summed = _look_up(words, batch.token_ids)
        if config.type_vocab_size:
            summed += _look_up(self.param("types", init, (config.type_vocab_size, config.hidden_size)), batch.type_ids)
        return summed + _look_up(positions, batch.positions), words


def _look_up(table: Array, ids: Array) -> Array:
    """Traced ids cannot be checked, so one that is out of range gives NaN and never another token's vector."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
