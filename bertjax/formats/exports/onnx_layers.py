"""The small parts that the ONNX encoder and heads share, in the patterns that ONNX Runtime fuses."""

import functools
import math

import numpy as np

from bertjax.core.checkpoint import Checkpoint
from bertjax.formats.exports.onnx_graph import Graph

HIDDEN = -1e30


class Layers:
    """Each takes and gives the name of a value in `graph`. Weights that are used again are stored once."""

    def __init__(self, checkpoint: Checkpoint, for_int8: bool) -> None:
        self.graph, self.config, self.weights = Graph(), checkpoint.config, checkpoint.tensors
        self.for_int8, self._within_one = for_int8, functools.cache(self._scale_within_one)

    def weight(self, name: str) -> str:
        return self.graph.constant(self.weights[name], name)

    def dense(self, x: str, name: str, scale: float = 1) -> str:
        g, kernel = self.graph, self.weights[f"{name}/kernel"]
        y = self.matmul(x, g.constant(np.reshape(kernel, (-1, kernel.shape[-1])) * scale, f"{name}/kernel"))
        return self.add_bias(y, name, scale)

    def matmul(self, x: str, matrix: str) -> str:
        """int8 gives all of `x` one scale, and in the later families a few huge tokens would leave the rest no bits."""
        g = self.graph
        if not (self.for_int8 and self.config.family):
            return g.MatMul(x, matrix)
        scaled, peaks = self._within_one(x)
        return g.Mul(g.MatMul(scaled, matrix), peaks)

    def _scale_within_one(self, x: str) -> tuple[str, str]:
        g = self.graph
        peaks = g.Max(g.ReduceMax(g.Abs(x), axes=[-1]), 1e-12)
        return g.Div(x, peaks), peaks

    def add_bias(self, x: str, name: str, scale: float = 1) -> str:
        g, bias = self.graph, self.weights.get(f"{name}/bias")
        return x if bias is None else g.Add(x, g.constant(bias * scale, f"{name}/bias"))

    def norm(self, x: str, name: str) -> str:
        g, epsilon, scale = self.graph, self.config.norm_epsilon, self.weight(f"{name}/scale")
        if self.config.norm == "rms":
            return g.Mul(g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), axes=[-1]), epsilon))), scale)
        bias = [self.weight(f"{name}/bias")] if self.config.norm_bias else []
        return g.LayerNormalization(x, scale, *bias, epsilon=epsilon)

    def activate(self, x: str, activation: str) -> str:
        g = self.graph
        if activation == "gelu_erf":
            return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)
        if activation == "gelu_tanh":
            inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
            return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))
        if activation == "silu":
            return g.Mul(x, g.Sigmoid(x))
        return {"relu": g.Relu, "tanh": g.Tanh, "none": g.Identity}[activation](x)
