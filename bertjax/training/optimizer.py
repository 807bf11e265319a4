"""AdamW or LAMB, with warm-up, decay and clipping, and which parameters they move."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from bertjax.base.errors import BertjaxError
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import TrainConfig
from bertjax.core.schema import Head, Spec, schema, unflatten


def trainable_specs(config: ModelConfig, heads: tuple[Head, ...], train: TrainConfig) -> dict[str, Spec]:
    """The parameters that training moves. The others get no gradient, moments or decay."""
    if train.freeze_layers > config.num_layers:
        raise BertjaxError(f"train.freeze_layers is {train.freeze_layers}, but there are {config.num_layers} layers")
    frozen = [f"encoder/layer_{index}/" for index in range(train.freeze_layers)]
    if frozen:
        frozen += ["encoder/embeddings/", "encoder/embedding_norm/"]
    if train.freeze_encoder:
        frozen = ["encoder/"]
    return {name: spec for name, spec in schema(config, heads).items() if not name.startswith(tuple(frozen))}


def make_schedule(train: TrainConfig, steps: int) -> optax.Schedule:
    """The rate for the update after `done` earlier ones. It is above zero for the first update and the last."""
    warmup = round(train.warmup * steps)

    def schedule(done: Array) -> Array:
        left = jnp.clip((steps - done) / max(steps - warmup, 1), 0, 1)
        decayed = {"linear": left, "cosine": jnp.sin(left * jnp.pi / 2) ** 2, "constant": jnp.ones(())}[train.decay]
        return train.learning_rate * jnp.where(done < warmup, (done + 1) / max(warmup, 1), decayed)

    return schedule  # type: ignore[return-value]


def make_optimizer(
    train: TrainConfig, steps: int, specs: Mapping[str, Spec], layers: int
) -> optax.GradientTransformation:
    is_matrix = unflatten({name: spec.role in ("kernel", "embedding") for name, spec in specs.items()})
    shares = unflatten({name: train.layer_decay ** _layers_above(name, layers) for name in specs})
    return optax.chain(
        optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
        optax.scale_by_adam(train.beta1, train.beta2, train.epsilon),
        optax.add_decayed_weights(train.weight_decay, is_matrix),
        # As in Google's LAMB, norms and biases skip the trust ratio as well as the decay.
        optax.masked(optax.scale_by_trust_ratio(), is_matrix) if train.optimizer == "lamb" else optax.identity(),
        optax.stateless(lambda updates, _: jax.tree.map(lambda update, share: update * share, updates, shares)),
        optax.scale_by_learning_rate(make_schedule(train, steps)),
    )


def _layers_above(name: str, layers: int) -> int:
    """0 for the heads, 1 for the top layer, and so on down to the embeddings."""
    part = name.split("/")[1]
    if part.startswith("layer_"):
        return layers - int(part.removeprefix("layer_"))
    return layers + 1 if part.startswith("embedding") else 0
