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
    """Give each device all devices' values, as `[ways, shots + queries, ...]`, with zeros in the empty cells."""
    cells = shape.ways * (shape.shots + shape.queries)
    local = jax.ops.segment_sum(values.reshape(-1, *values.shape[2:]), batch.targets["cell"].ravel(), cells)
    return all_rows(local[None]).sum(0).reshape(shape.ways, -1, *values.shape[2:])


def token_table(hidden: Float[Array, "rows length hidden"], batch: Batch, shape: EpisodeShape) -> Texts:
    """Give each device the token vectors of every example, in the cells of the table."""
    columns = batch.targets["columns"]
    is_token = as_table((columns >= 0).astype(jnp.int32), batch, shape) > 0
    return Texts(as_table(gather(hidden, columns), batch, shape), is_token)


def contrastive(vectors: Vectors, present: Present, temperature: float) -> Losses:
    """Make each example pick the others of its label from among all the rest (Khosla et al. 2020)."""
    ways, examples, width = vectors.shape
    units = normalize(vectors).reshape(-1, width)
    labels = jnp.arange(ways).repeat(examples)
    is_other = present.ravel() & ~jnp.eye(len(units), dtype=bool)
    log_probs = jax.nn.log_softmax(jnp.where(is_other, units @ units.T / temperature, -1e9))
    is_alike = is_other & (labels[:, None] == labels)
    losses = -jnp.where(is_alike, log_probs, 0).sum(-1) / jnp.maximum(is_alike.sum(-1), 1)
    return losses.reshape(ways, examples)


def by_cosine(vectors: Vectors, present: Present, shots: int, temperature: float) -> Losses:
    """Make each query pick its label by its cosines to the prototypes."""
    queries = normalize(vectors[:, shots:])
    prototypes = normalize(_prototypes(vectors, present, shots))
    logits = queries @ prototypes.T / temperature
    labels = jnp.arange(len(logits))[:, None]
    return _after_support(cross_entropy(logits, labels), shots)


def by_relation(heads: Params, vectors: Vectors, present: Present, shots: int) -> Losses:
    """Score each query against the prototypes with the relation head."""
    prototypes = _prototypes(vectors, present, shots)
    logits: Any = Relation().apply({"params": heads["relation"]}, vectors[:, shots:], prototypes)
    return _binary(logits, shots)


def by_mgimn(heads: Params, tokens: Texts, shots: int) -> Losses:
    """Score each query against every support example with MGIMN."""
    # A short label repeats its first example, as in a request.
    sources = jnp.where(tokens.mask[:, :shots].any(-1), jnp.arange(shots), 0)
    take_from_each_label = jax.vmap(lambda examples, indices: examples[indices])
    support = jax.tree.map(lambda x: take_from_each_label(x, sources), tokens)
    fused = apply_mgimn(heads, support, method="fuse_support")
    queries = jax.tree.map(lambda x: x[:, shots:], tokens)
    logits = jax.vmap(jax.vmap(lambda query: apply_mgimn(heads, query, support, fused)))(queries)
    return _binary(logits, shots)


def _prototypes(vectors: Vectors, present: Present, shots: int) -> Float[Array, "ways width"]:
    return vectors[:, :shots].sum(1) / present[:, :shots].sum(1, keepdims=True)


def _binary(logits: Float[Array, "ways queries ways"], shots: int) -> Losses:
    """Return the binary cross-entropy, since these heads answer with a sigmoid for each label."""
    truth = jnp.eye(len(logits))[:, None]
    return _after_support(optax.sigmoid_binary_cross_entropy(logits, truth).mean(-1), shots)


def _after_support(losses: Float[Array, "ways queries"], shots: int) -> Losses:
    """Put the queries' losses in their cells, after zeros for the support examples."""
    return jnp.pad(losses, ((0, 0), (shots, 0)))
