"""The contrastive losses. Each device scores its own sequences against those of all devices, a block at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.core.batch import Array
from bertjax.nn.pooling import normalize
from bertjax.parallel.sharding import all_rows
from bertjax.tasks.losses import IMPOSSIBLE

ANCHOR, POSITIVE = 1, 2  # a sequence's role; hard negatives come after, and padding is 0
UNPAIRED = -1  # a text that only a teacher says anything about
_SCORES_AT_ONCE = 2**25

Targets = Mapping[str, Array]


def contrast(vectors: Array, own: Targets, temperature: float, similarity: str = "cosine") -> tuple[Array, Array]:
    """For each anchor: its loss, and whether its positive beats every negative. A positive is to find its anchor."""
    if similarity == "cosine":
        vectors = normalize(vectors)
    candidates, others = jax.tree.map(all_rows, (vectors, own))

    def scores(vector: Array, one: Targets) -> tuple[Array, Array]:
        """With every sequence, and with its partner."""
        logits = _scores(candidates, vector, similarity) / temperature
        is_partner = (others["example"] == one["example"]) & (others["role"] == ANCHOR + POSITIVE - one["role"])
        return logits, jnp.where(is_partner, logits, 0).sum()

    def softmax(vector: Array, one: Targets) -> tuple[Array, Array]:
        logits, positive = scores(vector, one)
        return _against(positive, logits, _is_negative(one, others))

    if "score" not in own:
        return _in_blocks(softmax, vectors, own, len(candidates))

    positives = _in_blocks(lambda *one: scores(*one)[1], vectors, own, len(candidates))
    pairs = all_rows(positives)

    def cosent(positive: Array, one: Targets) -> tuple[Array, Array]:
        """A pair's negatives are the pairs with lower scores."""
        return _against(positive, pairs, (others["role"] == ANCHOR) & (others["score"] < one["score"]))

    return _in_blocks(cosent, positives, own, len(candidates))


def imitate(vectors: Array, own: Targets, temperature: float, softening: float) -> Array:
    """The divergence of each sequence's softened scores from a teacher's.

    A reranker has scored an anchor's own candidates. An embedder has given vectors, which score the whole batch.
    """
    vectors = normalize(vectors)
    candidates, others = jax.tree.map(all_rows, (vectors, own))

    def divergence(vector: Array, one: Targets) -> Array:
        is_in_group = others["example"] == one["example"]
        if one["teacher"].ndim:
            wanted = jnp.dot(others["teacher"], one["teacher"], precision="highest") / temperature
            counts = (others["role"] != 0) & ~(is_in_group & (others["role"] == one["role"]))
        else:
            wanted, counts = others["teacher"], is_in_group & (others["role"] >= POSITIVE)
        found = jnp.dot(candidates, vector, precision="highest") / temperature
        student, teacher = (jax.nn.log_softmax(jnp.where(counts, x / softening, IMPOSSIBLE)) for x in (found, wanted))
        return softening**2 * (jnp.exp(teacher) * (teacher - student)).sum()

    return _in_blocks(divergence, vectors, own, len(candidates))


def _scores(candidates: Array, vector: Array, similarity: str) -> Array:
    if similarity in ("cosine", "dot"):
        return jnp.dot(candidates, vector, precision="highest")
    return -jnp.linalg.norm(candidates - vector, 2 if similarity == "euclidean" else 1, axis=-1)


def _is_negative(one: Targets, others: Targets) -> Array:
    is_paraphrase = others["meaning"] == one["meaning"]
    if "links" in one:
        mine, theirs = one["links"], others["links"]
        is_paraphrase &= ((mine == theirs[:, :1]) | (mine[0] == theirs)).any(-1)
    is_partner = (others["example"] == one["example"]) & (others["role"] <= POSITIVE)
    is_candidate = jnp.where(one["role"] == ANCHOR, others["role"] >= POSITIVE, others["role"] == ANCHOR)
    return is_candidate & ~is_partner & ~is_paraphrase


def _against(positive: Array, logits: Array, is_negative: Array) -> tuple[Array, Array]:
    negatives = jnp.where(is_negative, logits, IMPOSSIBLE)
    return jax.nn.softplus(jax.nn.logsumexp(negatives) - positive), positive > negatives.max()


def _in_blocks(function: Callable[[Array, Targets], Any], values: Array, own: Targets, columns: int) -> Any:
    """Maps over the sequences. The backward pass computes each block of scores again, so only one is ever held."""
    if (block := max(_SCORES_AT_ONCE // columns, 1)) >= len(values):
        return jax.vmap(function)(values, own)
    return jax.lax.map(lambda one: jax.checkpoint(function, prevent_cse=False)(*one), (values, own), batch_size=block)
