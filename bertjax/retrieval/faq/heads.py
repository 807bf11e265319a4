"""The heads that compare a query with a support set.

`ways` counts the labels of a support set and `shots` the examples of each.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float

from bertjax.core.schema import Params

_MASKED = -1e30  # finite, so that a softmax over nothing but padding is too
_FIRST_BLOCKS = {"class": 1, "instance": 4, "episode": 7}  # where each level's rows begin in the kernel of `Fuse`
_dense = functools.partial(nn.Dense, precision="highest")
_matmul = functools.partial(jnp.matmul, precision="highest")


class Texts(NamedTuple):
    """The token vectors of padded texts."""

    vectors: Float[Array, "... length hidden"]
    mask: Bool[Array, "... length"]

    def joined(self, kept: int = 0) -> "Texts":
        """Return the texts as one long text, apart from the first `kept` axes."""
        return Texts(jax.lax.collapse(self.vectors, kept, -1), jax.lax.collapse(self.mask, kept))


class AttentionPooling(nn.Module):
    """A learned weighted mean of each text's tokens, which `members` marks."""

    @nn.compact
    def __call__(
        self, tokens: Float[Array, "... length hidden"], members: Bool[Array, "... texts length"]
    ) -> Float[Array, "... texts hidden"]:
        width = tokens.shape[-1]
        scores = _dense(1, use_bias=False, name="score")(jnp.tanh(_dense(width, name="hidden")(tokens)))
        weights = nn.softmax(jnp.where(members, scores.mT, _MASKED))
        return _dense(width, name="output")(_matmul(weights, tokens))


class Relation(nn.Module):
    """A relation network's logits (Sung et al. 2018)."""

    @nn.compact
    def __call__(
        self, queries: Float[Array, "*queries hidden"], prototypes: Float[Array, "ways hidden"]
    ) -> Float[Array, "*queries ways"]:
        query, prototype = jnp.broadcast_arrays(queries[..., None, :], prototypes)
        features = jnp.concatenate([query, prototype, abs(prototype - query), query * prototype], -1)
        hidden = nn.relu(_dense(features.shape[-1], name="hidden")(features))
        return _dense(1, name="output")(hidden)[..., 0]


class Fuse(nn.Module):
    """A dense layer over a token and three features of each level, applied a block of its rows at a time.

    So the levels keep their own shapes: only the instance level has an entry for each pair of texts.
    """

    width: int

    def setup(self) -> None:
        self.kernel = self.param("kernel", nn.initializers.lecun_normal(), (10 * self.width, self.width))
        self.bias = self.param("bias", nn.initializers.zeros, (self.width,))

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        return _matmul(x, self.kernel[: self.width]) + self.bias

    def level(self, name: str, x: Float[Array, "... length hidden"], other: Texts) -> Float[Array, "... length hidden"]:
        """Align the tokens with the other text, and return that level's term of the dense layer."""
        scores = _matmul(x, other.vectors.mT)
        weights = nn.softmax(jnp.where(other.mask[..., None, :], scores, _MASKED))
        aligned = _matmul(weights, other.vectors)
        features = jnp.concatenate([aligned, aligned * x, abs(aligned - x)], -1)
        first_row = _FIRST_BLOCKS[name] * self.width
        return _matmul(features, self.kernel[first_row : first_row + 3 * self.width])


def _mean_pool(tokens: Array, members: Array) -> Array:
    return _matmul(members.astype(tokens.dtype), tokens) / jnp.maximum(members.sum(-1, keepdims=True), 1)


class Mgimn(nn.Module):
    """Multi-grained interactive matching (Zhang et al. 2022). `pool` is called as `AttentionPooling` is."""

    width: int
    pool: Callable[[Array, Array], Any] = _mean_pool

    def setup(self) -> None:
        self.fuse = Fuse(self.width)
        self.compare = _dense(self.width)
        self.hidden = _dense(self.width)
        self.output = _dense(1)

    def __call__(self, query: Texts, support: Texts, fused_support: Array | None = None) -> Float[Array, "ways"]:
        """Return one query's logits for `[ways, shots]` texts. Queries can share the result of `fuse_support`."""
        x = query.vectors
        fused = self.fuse(x) + self.fuse.level("class", x, support.joined(1))
        fused += self.fuse.level("episode", x, support.joined())
        query_side = self._pooled(query, fused[:, None], support)
        if fused_support is None:
            fused_support = self.fuse_support(support)
        support_side = self._pooled(support, fused_support, query)

        pairs = [query_side, support_side, query_side * support_side, abs(query_side - support_side)]
        matches = nn.relu(self.compare(jnp.concatenate(pairs, -1)))
        is_shot = support.mask.any(-1, keepdims=True)
        matches = jnp.where(is_shot, matches, 0)
        mean_match = matches.sum(1) / jnp.maximum(is_shot.sum(1), 1)
        features = jnp.concatenate([mean_match, matches.max(1)], -1)
        return self.output(nn.relu(self.hidden(features)))[:, 0]

    def fuse_support(self, support: Texts) -> Float[Array, "ways shots length hidden"]:
        """Return the part of the support set's features that no query changes."""

        def levels(label: Texts) -> Array:
            in_class = self.fuse.level("class", label.vectors, label.joined())
            return in_class + self.fuse.level("episode", label.vectors, support.joined())

        # A label at a time, or memory is quadratic in the set.
        return self.fuse(support.vectors) + jax.lax.map(levels, support)

    def _pooled(self, texts: Texts, fused: Array, other: Texts) -> Float[Array, "ways shots hidden"]:
        """Add the instance level to the fused tokens, and pool them to a vector for each pair of texts."""
        features = nn.relu(fused + self.fuse.level("instance", texts.vectors, other))
        return self.pool(features, texts.mask[..., None, :])[..., 0, :]


def apply_mgimn(heads: Params, *arguments: Any, method: str = "__call__") -> Any:
    """Run a method of `Mgimn`, with the attention pooling that lies beside it in `heads`, if there is any."""
    module = Mgimn(heads["mgimn"]["fuse"]["bias"].size)
    if "attention_pooling" in heads:
        pool = functools.partial(AttentionPooling().apply, {"params": heads["attention_pooling"]})
        module = module.clone(pool=pool)
    return module.apply({"params": heads["mgimn"]}, *arguments, method=method)
