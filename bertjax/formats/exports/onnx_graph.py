"""An ONNX graph, built by calling its operators."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bertjax.formats.exports.signature import Axes

OPSET, IR_VERSION = 17, 8  # the oldest with LayerNormalization, so that old runtimes open it


class Graph:
    """`graph.Add(x, 1.0)` adds that node and gives its output's name. An input that is no name becomes a constant."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}

    def constant(self, value: Any, name: str | None = None) -> str:
        name = name or f"constant_{len(self._constants)}"
        if name not in self._constants:
            array = np.asarray(value)
            kind = np.float32 if array.dtype.kind == "f" else np.int64
            self._constants[name] = numpy_helper.from_array(array.astype(kind, order="C", copy=False), name)
        return name

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add_node(*inputs: Any, **attributes: Any) -> str:
            node = f"{operator}_{len(self._nodes)}"
            sources = [one if isinstance(one, str) else self.constant(one) for one in inputs]
            self._nodes.append(helper.make_node(operator, sources, [f"{node}:0"], node, **attributes))
            return f"{node}:0"

        return add_node

    def model(
        self, inputs: Mapping[str, Axes], outputs: Mapping[str, Axes], values: Mapping[str, str]
    ) -> onnx.ModelProto:
        """Inputs are int64 and outputs float32. Whatever no output needs is left out."""
        nodes, needed = [], set(outputs)
        for node in reversed(self._nodes + [helper.make_node("Identity", [values[name]], [name]) for name in outputs]):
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
