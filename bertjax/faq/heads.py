"""The heads that compare a query with a support set, as functions of their parameters.

`ways` counts the labels of a support set and `shots` the examples of each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bertjax.core.schema import Params

_MASKED = -1e30  # finite, so that a softmax over nothing but padding is too
_exactly = jax.default_matmul_precision("highest")


class Tokens(NamedTuple):
    vectors: Float[Array, "... length hidden"]
    mask: Bool[Array, "... length"]

    def joined(self) -> "Tokens":
        """All the texts as one."""
        return Tokens(self.vectors.reshape(-1, self.vectors.shape[-1]), self.mask.reshape(-1))


class Support(NamedTuple):
    """`[ways, shots]` texts, and the part of their MGIMN features that no query changes."""

    tokens: Tokens
    fused: Float[Array, "ways shots length hidden"]


@_exactly
def attention_pool(
    head: Params, tokens: Float[Array, "... length hidden"], members: Bool[Array, "... texts length"]
) -> Float[Array, "... texts hidden"]:
    scores = jnp.tanh(_dense(head["hidden"], tokens)) @ head["score"]["kernel"]
    return _dense(head["output"], jax.nn.softmax(jnp.where(members, scores.mT, _MASKED)) @ tokens)


@_exactly
def relation(
    head: Params, queries: Float[Array, "queries hidden"], prototypes: Float[Array, "ways hidden"]
) -> Float[Array, "queries ways"]:
    """A relation network's logits (Sung et al. 2018)."""
    query, prototype = jnp.broadcast_arrays(queries[:, None], prototypes)
    features = jnp.concatenate([query, prototype, abs(prototype - query), query * prototype], -1)
    return _score(head, features)


@_exactly
def mgimn_support(heads: Params, support: Tokens) -> Support:
    def fuse(label: Tokens) -> Array:
        return _fuse_with_support(heads["mgimn"]["fuse"], label.vectors, label, support)

    return Support(support, jax.lax.map(fuse, support))  # a label at a time, or memory is quadratic in the set


@_exactly
def mgimn(heads: Params, query: Tokens, support: Support) -> Float[Array, "ways"]:
    """One query's logits from multi-grained interactive matching (Zhang et al. 2022)."""
    head = heads["mgimn"]

    def pooled(own: Tokens, fused: Array, other: Tokens) -> Array:
        features = jax.nn.relu(fused + _fuse_level(head["fuse"], "instance", own.vectors, other))
        members = own.mask[..., None, :]
        if "attention_pooling" in heads:
            return attention_pool(heads["attention_pooling"], features, members)[:, 0]
        return (members.astype(features.dtype) @ features)[:, 0] / jnp.maximum(members.sum(-1), 1)

    def score(label: Support) -> Array:
        fused = _fuse_with_support(head["fuse"], query.vectors, label.tokens, support.tokens)
        asked, shown = pooled(query, fused, label.tokens), pooled(label.tokens, label.fused, query)
        pairs = jnp.concatenate([asked, shown, asked * shown, abs(asked - shown)], -1)
        matches, is_shot = jax.nn.relu(_dense(head["compare"], pairs)), label.tokens.mask.any(-1, keepdims=True)
        matches = jnp.where(is_shot, matches, 0)
        return _score(head, jnp.concatenate([matches.sum(0) / jnp.maximum(is_shot.sum(), 1), matches.max(0)]))

    return jax.vmap(score)(support)


# The fusing layer reads a token and then three features of each level. Applying it a block of rows at a time lets
# the levels keep their own shapes: only the instance level has an entry for each pair of texts.
_FIRST_BLOCK = {"class": 1, "instance": 4, "episode": 7}


def _fuse_with_support(layer: Params, x: Array, label: Tokens, episode: Tokens) -> Array:
    own = x @ layer["kernel"][: x.shape[-1]] + layer["bias"]
    return own + _fuse_level(layer, "class", x, label.joined()) + _fuse_level(layer, "episode", x, episode.joined())


def _fuse_level(layer: Params, level: str, x: Float[Array, "... length hidden"], other: Tokens) -> Array:
    aligned = jax.nn.softmax(jnp.where(other.mask[..., None, :], x @ other.vectors.mT, _MASKED)) @ other.vectors
    features, first = jnp.concatenate([aligned, aligned * x, abs(aligned - x)], -1), _FIRST_BLOCK[level] * x.shape[-1]
    return features @ layer["kernel"][first : first + features.shape[-1]]


def _score(head: Params, features: Array) -> Array:
    return _dense(head["output"], jax.nn.relu(_dense(head["hidden"], features)))[..., 0]


def _dense(layer: Params, x: Array) -> Array:
    return x @ layer["kernel"] + layer["bias"]
