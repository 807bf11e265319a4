"""Relative positions within the short kernel, which adds them to a head's raw scores and sums their gradients.

Each form is a tuple of arrays whose first axis is split between the groups of heads. In the kernel they are references.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bertjax.nn.kernels.relative import Bias, Terms, at_distances
from bertjax.nn.kernels.tiles import LANES, Ref, dot, only


class Head(NamedTuple):
    """One head of a tile, with the tile's queries and keys."""

    number: int
    """Its index within the block."""
    lanes: slice
    part: slice
    """Its sublanes in the transposed tile."""
    q: Array
    k: Array


class Strips(NamedTuple):
    """A bias for each head, between one tile of queries and the keys from a row's length before it to as far after.

    Every tile of a row's queries finds its own bias in there, as a slice of whole registers.
    """

    strips: Ref
    """The biases, as `[heads, 2 * length - 128, 128]`."""

    def scores(self, head: Head) -> Array:
        """Return what is added to the head's raw scores."""
        length = len(head.q)
        starts = range(length - LANES, -1, -LANES)
        return jnp.concatenate([self.strips[head.number, start : start + length, :] for start in starts], axis=1)

    def pull_back(self, head: Head, score_grads: Array, grads: "Strips") -> tuple[Array, Array] | None:
        """Add to `grads`. A bias gives queries and keys no gradient."""
        count = len(head.q) // LANES
        for place in range(2 * count - 1):
            ahead = place - (count - 1)
            diagonal = [score_grads[_tile(n + ahead), _tile(n)] for n in range(count) if 0 <= n + ahead < count]
            grads.strips[head.number, _tile(place), :] += sum(diagonal[1:], diagonal[0])
        return None


class Vectors(NamedTuple):
    """DeBERTa's queries and keys by distance, each as `[hidden, 2 * length]`.

    Column `length + j - i` holds what token `i` meets in its score with token `j`.
    """

    queries: Ref
    keys: Ref

    def scores(self, head: Head) -> Array:
        """Return what is added to the head's raw scores."""
        return _meet(head.k, self.queries, head) + _meet(head.q, self.keys, head).T

    def pull_back(self, head: Head, score_grads: Array, grads: "Vectors") -> tuple[Array, Array] | None:
        """Add to `grads`, and give what these terms add to the transposed gradients of the head's queries and keys."""
        q_grad = _meet_backward(head.q, self.keys, head, score_grads.T, grads.keys)
        k_grad = _meet_backward(head.k, self.queries, head, score_grads, grads.queries)
        return q_grad, k_grad


Form = Strips | Vectors


def form_of(terms: Terms, length: int, head_size: int) -> Form:
    """Lay the terms out as the kernel reads them. XLA builds them, and takes their gradients back to the tables."""
    if isinstance(terms, Bias):
        strips = terms.between(LANES, 2 * length - LANES, ahead=LANES - length)
        return Strips(strips.mT * math.sqrt(head_size))  # the kernel scales the sum
    queries = at_distances(terms.queries[::-1], -length, 2 * length)
    keys = at_distances(terms.keys, -length, 2 * length)
    return Vectors(queries.T, keys.T)


def _meet(tokens: Array, vectors: Ref, head: Head) -> Array:
    """Return each token's product with the vector of its distance to each other one, as `[tokens, others]`."""
    length = len(tokens)
    table = only(vectors[head.lanes, :], head.part)
    by_tile = [dot(tokens[_tile(n)], table[:, _within_reach(n, length)]) for n in range(length // LANES)]
    return jnp.concatenate([_skew(products) for products in by_tile])


def _meet_backward(tokens: Array, vectors: Ref, head: Head, score_grads: Array, vector_grads: Ref) -> Array:
    """Add to `vector_grads`, and give the tokens' gradient, transposed."""
    length = len(tokens)
    features = slice(head.lanes.start + head.part.start, head.lanes.start + head.part.stop)
    tokens_t = tokens.T[head.part]
    token_grads = []
    for n in range(length // LANES):
        reach = _within_reach(n, length)
        product_grads = _unskew(score_grads[_tile(n)]).astype(tokens.dtype)
        token_grads.append(dot(vectors[features, reach], product_grads, over=1))
        vector_grads[features, reach] += dot(tokens_t[:, _tile(n)], product_grads)
    return jnp.concatenate(token_grads, axis=1)


def _skew(x: Array) -> Array:
    """Return `x[i, 128 + j - i]`, for 128 rows. A lane comes from one of two neighbouring tiles, and is then turned."""
    rows, lanes = _places()
    tiles = [x[:, _tile(n)] for n in range(x.shape[1] // LANES)]
    mixed = [jnp.where(rows + lanes < LANES, right, left) for left, right in itertools.pairwise(tiles)]
    return jnp.concatenate([_turn(tile, lanes - rows) for tile in mixed], axis=1)


def _unskew(x: Array) -> Array:
    """Return the gradient of `_skew`."""
    rows, lanes = _places()
    turned = [_turn(x[:, _tile(n)], lanes + rows) for n in range(x.shape[1] // LANES)]
    zeros = jnp.zeros_like(turned[0])
    pairs = itertools.pairwise([zeros, *turned, zeros])
    return jnp.concatenate([jnp.where(rows + lanes < LANES, left, right) for left, right in pairs], axis=1)


def _turn(tile: Array, sources: Array) -> Array:
    """Reorder each row's lanes. `pltpu.roll` can stagger the rows one way only, and a gradient needs both."""
    return jnp.take_along_axis(tile, sources & (LANES - 1), axis=1, mode="promise_in_bounds")


def _places() -> tuple[Array, Array]:
    rows = jax.lax.broadcasted_iota(jnp.int32, (LANES, LANES), 0)
    lanes = jax.lax.broadcasted_iota(jnp.int32, (LANES, LANES), 1)
    return rows, lanes


def _within_reach(tile: int, length: int) -> slice:
    """Return the columns of `Vectors` that this tile of tokens meets."""
    return slice(length - (tile + 1) * LANES, 2 * length - tile * LANES)


def _tile(number: int) -> slice:
    return slice(number * LANES, (number + 1) * LANES)
