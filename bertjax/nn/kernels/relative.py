"""What relative positions add to attention's scores, given by distance so that no kernel needs them pair by pair.

A distance is a key's column less its query's. A table runs from `-reach` to `reach`, and its ends serve all beyond.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bertjax.nn.kernels.rotary import Rotary

Scores = Float[Array, "#rows heads queries keys"]
Queries = Float[Array, "rows queries hidden"]
Keys = Float[Array, "rows keys hidden"]


class Bias(NamedTuple):
    """A number for each distance and head, as in MPNet."""

    table: Float[Array, "distances heads"]

    def scores(self, query: Queries, key: Keys, heads: int, ahead: Any = 0) -> Scores:
        """Return what is added to the scaled scores, where the first key is `ahead` columns after the first query."""
        return self.between(query.shape[1], key.shape[1], ahead)[None]

    def between(self, queries: Any, keys: Any, ahead: Any) -> Float[Array, "heads queries keys"]:
        """Return the bias between so many queries and keys."""
        by_distance = at_distances(self.table, ahead - queries, queries + keys + 1).T
        heads, distances = by_distance.shape
        return _by_column(jnp.broadcast_to(by_distance[:, None], (heads, queries, distances)))


class Disentangled(NamedTuple):
    """A key for each distance, which meets the token's query, and a query, which meets its key (He et al. 2021)."""

    queries: Float[Array, "distances hidden"]
    keys: Float[Array, "distances hidden"]

    def scores(self, query: Queries, key: Keys, heads: int, ahead: Any = 0) -> Scores:
        """Return what `Bias.scores` does. For a block of queries it takes memory that is linear in the keys."""
        rows, queries, hidden = query.shape
        keys = key.shape[1]
        by_query = _against(query, at_distances(self.keys, ahead - queries, queries + keys + 1), heads)

        def by_key(key: Keys, ahead: Any) -> Array:
            vectors = at_distances(self.queries, ahead - queries, queries + key.shape[1] + 1)
            return _against(key, vectors[::-1], heads).mT

        if queries == keys:
            return (by_query + by_key(key, ahead)) * (hidden // heads) ** -0.5
        # All keys together would each meet the distances of all the others.
        pieces = jnp.pad(key, ((0, 0), (0, -keys % queries), (0, 0))).reshape(rows, -1, queries, hidden)
        by_piece = jax.vmap(by_key, (1, 0), 3)(pieces, ahead + jnp.arange(0, keys, queries))
        return (by_query + by_piece.reshape(rows, heads, queries, -1)[..., :keys]) * (hidden // heads) ** -0.5


Terms = Bias | Disentangled
Kind = Literal["none", "rotary", "bias", "disentangled"]
ADDED_KINDS = "bias", "disentangled"


def kind_of(relative: Rotary | Terms | None) -> Kind:
    """Name the kind of positions as `ModelConfig` does."""
    kinds: dict[type, Kind] = {Rotary: "rotary", Bias: "bias", Disentangled: "disentangled"}
    return "none" if relative is None else kinds[type(relative)]


def at_distances(table: Float[Array, "distances width"], first: Any, count: Any) -> Float[Array, "count width"]:
    """Return the table's rows for so many distances, from `first` up."""
    reach = (table.shape[0] - 1) // 2
    if not all(isinstance(size, int) for size in (first, count, reach)):  # They are traced, or an export's symbols.
        return jnp.take(table, reach + first + jnp.arange(count), axis=0, mode="clip")
    # Slices, as the gradient of a gather is slow on a TPU.
    before = max(-first - reach, 0)
    after = max(first + count - 1 - reach, 0)
    first_row = table[0]
    last_row = table[-1]
    rows_before = jnp.broadcast_to(first_row, (before, table.shape[1]))
    rows_after = jnp.broadcast_to(last_row, (after, table.shape[1]))
    start = before + reach + first
    return jnp.concatenate([rows_before, table, rows_after])[start : start + count]


def _against(tokens: Array, vectors: Array, heads: int) -> Array:
    """Return each token's product with the vector of its distance to each column."""
    tokens, vectors = (x.reshape(*x.shape[:-1], heads, -1) for x in (tokens, vectors))
    return _by_column(jnp.einsum("rlhd,ehd->rhle", tokens, vectors, preferred_element_type=jnp.float32))


def _by_column(x: Float[Array, "*each rows distances"]) -> Float[Array, "*each rows columns"]:
    """Return `x[..., i, rows + j - i]`, of `rows + columns + 1` distances.

    Reading rows one short shifts each by one, where a gather would be slow on a TPU.
    """
    *each, rows, width = x.shape
    flat = x.reshape(*each, rows * width)[..., : rows * (width - 1)]
    return flat.reshape(*each, rows, width - 1)[..., rows:]
