"""The relation and MGIMN heads over requests of any size, in a few compiled shapes."""

import functools
from typing import Any

import jax
import numpy as np

from bertjax.core.schema import Params
from bertjax.data.packing import bucket_for
from bertjax.data.ragged import round_up
from bertjax.faq.episodes import padded
from bertjax.faq.heads import Relation, Texts, apply_mgimn

_QUERIES_AT_ONCE, _PROTOTYPES_AT_ONCE = 4, 32
_LEAST_WAYS, _LEAST_SHOTS, _LEAST_LENGTH = 8, 4, 16


def relation_scores(heads: Params, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    """`[queries, ways]`, a block of one shape at a time."""
    columns = _blocks(prototypes, _PROTOTYPES_AT_ONCE)
    scores = [[_relation(heads, rows, block) for block in columns] for rows in _blocks(queries, _QUERIES_AT_ONCE)]
    return np.block(jax.device_get(scores))[: len(queries), : len(prototypes)]


def mgimn_scores(
    heads: Params, vectors: np.ndarray, lengths: np.ndarray, queries: np.ndarray, support: np.ndarray
) -> np.ndarray:
    """`[queries, ways]`. Texts are token `vectors` end to end; `queries` and the `[ways, shots]` support index them."""
    tokens, mask = padded(vectors, np.append(lengths, 0), bucket_for(lengths.max(), [_LEAST_LENGTH]))
    ways, shots = support.shape
    table = np.full((bucket_for(ways, [_LEAST_WAYS]), bucket_for(shots, [_LEAST_SHOTS])), -1)  # the text of no tokens
    table[:ways, :shots] = support
    examples = jax.device_put(Texts(tokens[table], mask[table]))
    fused = _mgimn_support(heads, examples)
    scores = [_mgimn(heads, Texts(tokens[query], mask[query]), examples, fused) for query in queries]
    return np.stack(scores)[:, :ways]


def _blocks(vectors: np.ndarray, size: int) -> np.ndarray:
    spare = round_up(len(vectors), size) - len(vectors)
    return np.pad(vectors, ((0, spare), (0, 0))).reshape(-1, size, vectors.shape[1])


@jax.jit
def _relation(heads: Params, queries: jax.Array, prototypes: jax.Array) -> jax.Array:
    logits: Any = Relation().apply({"params": heads["relation"]}, queries, prototypes)
    return jax.nn.sigmoid(logits)


_mgimn_support = jax.jit(functools.partial(apply_mgimn, method="fuse_support"))


@jax.jit
def _mgimn(heads: Params, query: Texts, support: Texts, fused: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(apply_mgimn(heads, query, support, fused))
