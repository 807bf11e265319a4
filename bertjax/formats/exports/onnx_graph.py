"""An ONNX graph that is built by calling its operators, and the small layers that the encoder and heads share."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bertjax.core.checkpoint import Checkpoint
from bertjax.formats.exports.signature import Axes

OPSET = 17  # the oldest with LayerNormalization, so that old runtimes open it
IR_VERSION = 8
HIDDEN = -1e30  # added to a score, to leave it out of a softmax or a maximum


class Graph:
    """`graph.Add(x, 1.0)` adds that node and gives its output's name. An input that is no name becomes a constant."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}

    def constant(self, value: Any, name: str | None = None) -> str:
        """Store an array as float32 or int64, once for each name, and return its name."""
        name = name or f"constant_{len(self._constants)}"
        if name not in self._constants:
            array = np.asarray(value)
            dtype = np.float32 if array.dtype.kind == "f" else np.int64
            self._constants[name] = numpy_helper.from_array(array.astype(dtype, order="C", copy=False), name)
        return name

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add_node(*inputs: Any, **attributes: Any) -> str:
            node = f"{operator}_{len(self._nodes)}"
            sources = [source if isinstance(source, str) else self.constant(source) for source in inputs]
            self._nodes.append(helper.make_node(operator, sources, [f"{node}:0"], node, **attributes))
            return f"{node}:0"

        return add_node

    def model(
        self, inputs: Mapping[str, Axes], outputs: Mapping[str, Axes], values: Mapping[str, str]
    ) -> onnx.ModelProto:
        """Return the model, with int64 inputs and float32 outputs. Whatever no output needs is left out."""
        named_outputs = [helper.make_node("Identity", [values[name]], [name]) for name in outputs]
        nodes = []
        needed = set(outputs)
        for node in reversed(self._nodes + named_outputs):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        graph = helper.make_graph(
            nodes[::-1],
            "bert",
            [helper.make_tensor_value_info(name, onnx.TensorProto.INT64, axes) for name, axes in inputs.items()],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, axes) for name, axes in outputs.items()],
            [tensor for name, tensor in self._constants.items() if name in needed],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="bertjax")


class Layers:
    """Layers in the patterns that ONNX Runtime fuses. Each takes and gives the name of a value in `graph`."""

    def __init__(self, checkpoint: Checkpoint, for_int8: bool) -> None:
        self.graph = Graph()
        self.config = checkpoint.config
        self.weights = checkpoint.tensors
        self.for_int8 = for_int8
        self._within_one = functools.cache(self._scale_within_one)

    def weight(self, name: str) -> str:
        """Return the name of a weight's constant. A weight that is used again is stored once."""
        return self.graph.constant(self.weights[name], name)

    def dense(self, x: str, name: str, scale: float = 1) -> str:
        """Apply a dense layer, with `scale` folded into its weights."""
        kernel = self.weights[f"{name}/kernel"]
        matrix = np.reshape(kernel, (-1, kernel.shape[-1])) * scale
        y = self.matmul(x, self.graph.constant(matrix, f"{name}/kernel"))
        return self.add_bias(y, name, scale)

    def matmul(self, x: str, matrix: str) -> str:
        """Multiply by a matrix. For int8, the later families first scale each token by its own peak.

        int8 gives all of `x` one scale, and their few huge tokens would leave the rest no bits.
        """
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
        g = self.graph
        bias = self.weights.get(f"{name}/bias")
        if bias is None:
            return x
        return g.Add(x, g.constant(bias * scale, f"{name}/bias"))

    def norm(self, x: str, name: str) -> str:
        g = self.graph
        epsilon = self.config.norm_epsilon
        scale = self.weight(f"{name}/scale")
        if self.config.norm == "rms":
            mean_square = g.ReduceMean(g.Pow(x, 2.0), axes=[-1])
            return g.Mul(g.Div(x, g.Sqrt(g.Add(mean_square, epsilon))), scale)
        if self.config.norm_bias:
            return g.LayerNormalization(x, scale, self.weight(f"{name}/bias"), epsilon=epsilon)
        return g.LayerNormalization(x, scale, epsilon=epsilon)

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
