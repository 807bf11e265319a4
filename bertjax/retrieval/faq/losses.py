"""Losses over one episode, whose examples may be spread over any rows and devices."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Shaped

from bertjax.core.batch import Batch
from bertjax.core.schema import Params
from bertjax.nn.layers import gather
from bertjax.nn.pooling import normalize
from bertjax.parallel.sharding import all_rows
from bertjax.retrieval.faq.episodes import EpisodeShape
from bertjax.retrieval.faq.heads import Relation, Texts, apply_mgimn
from bertjax.tasks.losses import cross_entropy

Vectors = Float[Array, "ways examples width"]
Present = Bool[Array, "ways examples"]
Losses = Float[Array, "ways examples"]


def as_table(values: Shaped[Array, "rows slots ..."], batch: Batch, shape: EpisodeShape) -> Array:
    """On each device: every device's values, as `[ways, shots + queries, ...]`, with zeros in the empty cells."""
    cells = shape.ways * (shape.shots + shape.queries)
    own = jax.ops.segment_sum(values.reshape(-1, *values.shape[2:]), batch.targets["cell"].ravel(), cells)
    return all_rows(own[None]).sum(0).reshape(shape.ways, -1, *values.shape[2:])


def token_table(hidden: Float[Array, "rows length hidden"], batch: Batch, shape: EpisodeShape) -> Texts:
    columns = batch.targets["columns"]
    is_token = as_table((columns >= 0).astype(jnp.int32), batch, shape) > 0
    return Texts(as_table(gather(hidden, columns), batch, shape), is_token)


def contrastive(vectors: Vectors, present: Present, temperature: float) -> Losses:
    """Each example picks each other of its label from among all the rest (Khosla et al. 2020)."""
    ways, examples, width = vectors.shape
    units, labels = normalize(vectors).reshape(-1, width), jnp.arange(ways).repeat(examples)
    is_other = present.ravel() & ~jnp.eye(len(units), dtype=bool)
    log_probs = jax.nn.log_softmax(jnp.where(is_other, units @ units.T / temperature, -1e9))
    is_alike = is_other & (labels[:, None] == labels)
    return (-jnp.where(is_alike, log_probs, 0).sum(-1) / jnp.maximum(is_alike.sum(-1), 1)).reshape(ways, examples)


def by_cosine(vectors: Vectors, present: Present, shots: int, temperature: float) -> Losses:
    logits = normalize(vectors[:, shots:]) @ normalize(_prototypes(vectors, present, shots)).T / temperature
    return _after_support(cross_entropy(logits, jnp.arange(len(logits))[:, None]), shots)


def by_relation(heads: Params, vectors: Vectors, present: Present, shots: int) -> Losses:
    prototypes = _prototypes(vectors, present, shots)
    logits: Any = Relation().apply({"params": heads["relation"]}, vectors[:, shots:], prototypes)
    return _binary(logits, shots)


def by_mgimn(heads: Params, tokens: Texts, shots: int) -> Losses:
    # A short label repeats its first example, as in a request.
    source = jnp.where(tokens.mask[:, :shots].any(-1), jnp.arange(shots), 0)
    support = jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, source), tokens)
    fused = apply_mgimn(heads, support, method="fuse_support")
    queries = jax.tree.map(lambda x: x[:, shots:], tokens)
    return _binary(jax.vmap(jax.vmap(lambda query: apply_mgimn(heads, query, support, fused)))(queries), shots)


def _prototypes(vectors: Vectors, present: Present, shots: int) -> Float[Array, "ways width"]:
    return vectors[:, :shots].sum(1) / present[:, :shots].sum(1, keepdims=True)


def _binary(logits: Float[Array, "ways queries ways"], shots: int) -> Losses:
    """These heads answer with a sigmoid for each label, so that is what is trained."""
    truth = jnp.eye(len(logits))[:, None]
    return _after_support(optax.sigmoid_binary_cross_entropy(logits, truth).mean(-1), shots)


def _after_support(losses: Float[Array, "ways queries"], shots: int) -> Losses:
    return jnp.pad(losses, ((0, 0), (shots, 0)))
