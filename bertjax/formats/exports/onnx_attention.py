"""Self-attention in ONNX, with its windows and its rotary and relative positions."""

import functools

import numpy as np
import onnx

from bertjax.formats.exports.onnx_layers import HIDDEN, Layers
from bertjax.nn.positions import buckets, frequencies


class Attention:
    """Of all tokens to all, or of each row's first alone. What goes only by position is built once for all layers."""

    def __init__(self, layers: Layers, is_real: str, first_only: bool = False) -> None:
        g = self.graph = layers.graph
        self.layers, self.config, self.first_only = layers, layers.config, first_only
        self._padding = g.Unsqueeze(g.Mul(g.Sub(1.0, is_real), HIDDEN), [1, 2])
        self._columns = g.Range(0, g.Gather(g.Shape(is_real), 1), 1)
        self._distances = g.Sub(g.Unsqueeze([0] if first_only else self._columns, [1]), self._columns)
        self._bias, self._turns = functools.cache(self._build_bias), functools.cache(self._build_turns)

    def __call__(self, x: str, name: str, window: int | None) -> str:
        g, config = self.graph, self.config
        query = self._by_head(g.Slice(x, [0], [1], [1]) if self.first_only else x, name, "query")
        key, value = self._by_head(x, name, "key"), self._by_head(x, name, "value")
        if config.position_embedding == "rotary":
            theta = config.local_rope_theta if window else config.rope_theta
            query = query if self.first_only else self._rotate(query, theta)  # position 0 turns by nothing
            key = self._rotate(key, theta)
        if config.num_kv_heads:
            groups = np.arange(config.num_heads) * config.kv_heads // config.num_heads
            key, value = g.Gather(key, groups, axis=1), g.Gather(value, groups, axis=1)

        scores = g.MatMul(query, self._transposed(key))
        if config.relative_attention == "disentangled":
            scores = g.Add(scores, self._disentangled_scores(query, key, name))
        mixed = g.MatMul(g.Softmax(g.Add(scores, self._bias(window)), axis=-1), value)
        merged = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, config.hidden_size])
        return self.layers.dense(merged, f"{name}/output")

    def _by_head(self, x: str, name: str, part: str) -> str:
        """`[rows, heads, length, head_size]`. The scores' scale is folded into the queries' weights."""
        g, config = self.graph, self.config
        terms = 3 if config.relative_attention == "disentangled" else 1
        heads, scale = (
            (config.num_heads, (terms * config.head_size) ** -0.5) if part == "query" else (config.kv_heads, 1)
        )
        projected = self.layers.dense(x, f"{name}/{part}", scale)
        return g.Transpose(g.Reshape(projected, [0, 0, heads, config.head_size]), perm=[0, 2, 1, 3])

    def _transposed(self, x: str) -> str:
        return self.graph.Transpose(x, perm=[0, 1, 3, 2])

    def _build_bias(self, window: int | None) -> str:
        g, bias = self.graph, self._padding
        if window:
            bias = g.Add(bias, g.Where(g.Greater(g.Abs(self._distances), window), HIDDEN, 0.0))
        if self.config.relative_attention == "bias":
            # Behind a Transpose the table is no constant, so int8 leaves it exact.
            table = g.Transpose(self.layers.weight("encoder/relative/table"))
            bias = g.Add(bias, g.Gather(table, self._buckets, axis=1))
        return bias

    def _rotate(self, x: str, theta: float) -> str:
        g, size, (cos, sin) = self.graph, self.config.head_size, self._turns(theta)
        partners = g.Concat(g.Slice(x, [size // 2], [size], [3]), g.Slice(x, [0], [size // 2], [3]), axis=3)
        return g.Add(g.Mul(x, cos), g.Mul(partners, sin))

    def _build_turns(self, theta: float) -> tuple[str, str]:
        """Cosines and sines, `[length, head_size]`. The first half's angles are negative, which gives its sign."""
        g, rates = self.graph, frequencies(self.config.head_size, theta)
        angles = g.Mul(g.Unsqueeze(g.Cast(self._columns, to=onnx.TensorProto.FLOAT), [1]), np.hstack([-rates, rates]))
        return g.Cos(angles), g.Sin(angles)

    def _disentangled_scores(self, query: str, key: str, name: str) -> str:
        """Each token is scored against the buckets that this length reaches, and each pair then picks its own."""
        g, (start, end, by_query, by_key) = self.graph, self._reached

        def scores(tokens: str, part: str, picks: str) -> str:
            vectors = g.Slice(self._by_head(self._vectors, name, part), start, end, [2])
            return g.GatherElements(g.MatMul(tokens, self._transposed(vectors)), picks, axis=3)

        return g.Add(scores(query, "key", by_query), self._transposed(scores(key, "query", by_key)))

    @functools.cached_property
    def _buckets(self) -> str:
        """`[queries, keys]`"""
        g, reach = self.graph, self.config.relative_distance
        return g.Gather(buckets(self.config), g.Add(g.Clip(self._distances, -reach, reach), reach))

    @functools.cached_property
    def _vectors(self) -> str:
        table = self.graph.Unsqueeze(self.layers.weight("encoder/relative/table"), [0])
        return self.layers.norm(table, "encoder/relative/norm")

    @functools.cached_property
    def _reached(self) -> tuple[str, str, str, str]:
        """Where the buckets in use start and end, and each pair's among them, by query and by key."""
        g, flat = self.graph, self.graph.Reshape(self._buckets, [-1])
        start, end = g.ReduceMin(flat), g.Add(g.ReduceMax(flat), 1)
        shape = g.Concat(g.Shape(self._padding, end=1), [self.config.num_heads, 1, 1], axis=0)
        picks = g.Sub(self._buckets, start)
        return start, end, g.Expand(picks, shape), g.Expand(g.Transpose(picks), shape)
