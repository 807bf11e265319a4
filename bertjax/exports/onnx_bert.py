"""The model of `bertjax.nn` again, in ONNX's standard operators and in the patterns that ONNX Runtime fuses."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bertjax.core.checkpoint import Checkpoint
from bertjax.exports import signature
from bertjax.exports.signature import Axes

_HIDDEN = -1e30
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


class OnnxBert:
    def __init__(self, checkpoint: Checkpoint, tie_decoder: bool) -> None:
        self.checkpoint, self.config, self.tie_decoder = checkpoint, checkpoint.config, tie_decoder
        self.graph, self.weights, self.heads = Graph(), checkpoint.tensors, checkpoint.heads

    def build(self) -> onnx.ModelProto:
        g, outputs = self.graph, signature.output_axes(self.checkpoint)
        ids, mask, types = signature.INPUTS
        if "choice" in self.heads:
            ids, mask, types = (g.Flatten(name, axis=2) for name in signature.INPUTS)
        is_real = g.Cast(g.Cast(mask, to=onnx.TensorProto.BOOL), to=onnx.TensorProto.FLOAT)
        needs_first_only = self.config.pooler == "cls" and all("length" not in axes for axes in outputs.values())
        hidden = self._encode(self._embed(ids, types), is_real, needs_first_only)
        values = self._run_heads(hidden, g.Unsqueeze(is_real, [2]))
        return g.model(dict.fromkeys(signature.INPUTS, signature.input_axes(self.checkpoint)), outputs, values)

    def _embed(self, ids: str, types: str) -> str:
        g = self.graph

        def look_up(table: str, ids: str) -> str:
            # A negative index would count from the end. Past the end, it is an error.
            return g.Gather(self._weight(table), g.Where(g.Less(ids, 0), len(self.weights[table]), ids))

        x = g.Add(look_up("encoder/embeddings/words", ids), self._positions(ids))
        return g.Add(x, look_up("encoder/embeddings/types", types)) if self.config.type_vocab_size else x

    def _positions(self, ids: str) -> str:
        g, config, name = self.graph, self.config, "encoder/embeddings/positions"
        if not config.position_offset:
            return g.Gather(self._weight(name), g.Range(0, g.Gather(g.Shape(ids), 1), 1))
        table = np.vstack([config.padding_position or np.zeros(config.hidden_size), self.weights[name]])
        counts = g.Cast(g.Not(g.Equal(ids, config.position_offset - 1)), to=onnx.TensorProto.INT64)
        return g.Gather(g.constant(table, name), g.Mul(g.CumSum(counts, 1), counts))

    def _encode(self, x: str, is_real: str, needs_first_only: bool) -> str:
        g, config = self.graph, self.config
        is_post = config.norm_position == "post"
        bias = g.Unsqueeze(g.Mul(g.Sub(1.0, is_real), _HIDDEN), [1, 2])
        x = self._norm(x, "encoder/embedding_norm") if is_post else x
        for index in range(config.num_layers):
            layer = f"encoder/layer_{index}"
            keys = queries = x if is_post else self._norm(x, f"{layer}/attention_norm")
            if needs_first_only and index == config.num_layers - 1:  # a classifier reads no other token of this layer
                x, queries = (g.Slice(tokens, [0], [1], [1]) for tokens in (x, queries))
            x = g.Add(self._attend(queries, keys, bias, f"{layer}/attention"), x)
            x = self._norm(x, f"{layer}/attention_norm") if is_post else x
            inner = self._dense(x if is_post else self._norm(x, f"{layer}/mlp_norm"), f"{layer}/mlp/input")
            x = g.Add(self._dense(self._activate(inner, config.activation), f"{layer}/mlp/output"), x)
            x = self._norm(x, f"{layer}/mlp_norm") if is_post else x
        return x if is_post else self._norm(x, "encoder/final_norm")

    def _attend(self, queries: str, keys: str, bias: str, name: str) -> str:
        g, config = self.graph, self.config

        def by_head(x: str, part: str, order: list[int], scale: float = 1) -> str:
            projected = self._dense(x, f"{name}/{part}", scale)
            return g.Transpose(g.Reshape(projected, [0, 0, config.num_heads, config.head_size]), perm=order)

        query = by_head(queries, "query", [0, 2, 1, 3], config.head_size**-0.5)
        weights = g.Softmax(g.Add(g.MatMul(query, by_head(keys, "key", [0, 2, 3, 1])), bias), axis=-1)
        mixed = g.Transpose(g.MatMul(weights, by_head(keys, "value", [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self._dense(g.Reshape(mixed, [0, 0, config.hidden_size]), f"{name}/output")

    def _run_heads(self, hidden: str, is_real: str) -> dict[str, str]:
        g, config, heads = self.graph, self.config, self.heads
        values = {"last_hidden_state": hidden, "sentence_embedding": self._sentence_embedding(hidden, is_real)}
        if "pooler" in heads:
            if config.pooler == "textcnn":
                pooled = self._textcnn(hidden, is_real)
            else:
                pooled = self._dense(self._pool(hidden, is_real, "cls"), "heads/pooler")
            values["pooler_output"] = pooled = self._activate(pooled, config.pooler_activation)
        if "next_sentence" in heads:
            values["seq_relationship_logits"] = self._dense(pooled, "heads/next_sentence")
        if "classifier" in heads:
            values["logits"] = self._dense(pooled, "heads/classifier")
        elif "choice" in heads:
            values["logits"] = g.Reshape(self._dense(pooled, "heads/choice"), g.Shape("input_ids", end=2))
        elif "tagger" in heads:
            values["logits"] = self._dense(hidden, "heads/tagger")
        elif "masked_lm" in heads:
            values["logits"] = self._masked_lm(hidden)
        if "span" in heads:
            both = self._dense(hidden, "heads/span")
            values["start_logits"], values["end_logits"] = (g.Gather(both, side, axis=2) for side in (0, 1))
        return values

    def _masked_lm(self, hidden: str) -> str:
        g, config, words = self.graph, self.config, "encoder/embeddings/words"
        x = self._dense(hidden, "heads/masked_lm/transform")
        x = self._norm(self._activate(x, config.masked_lm_activation or config.activation), "heads/masked_lm/norm")
        decoder = g.Transpose(self._weight(words)) if self.tie_decoder else g.constant(self.weights[words].T, "decoder")
        return g.Add(g.MatMul(x, decoder), self._weight("heads/masked_lm/bias"))

    def _textcnn(self, hidden: str, is_real: str) -> str:
        """Each convolution as a matmul over shifted copies, which int8 speeds up where a Conv node would slow down."""
        g, config = self.graph, self.config
        shifted = [g.Mul(hidden, is_real)]
        while len(shifted) < max(config.cnn_widths):
            shifted.append(g.Slice(g.Pad(shifted[-1], [0, 0, 0, 0, 1, 0]), [1], [config.max_positions + 1], [1]))
        responses = [
            self._dense(g.Concat(*shifted[:width], axis=2), f"heads/pooler/conv_{index}")
            for index, width in enumerate(config.cnn_widths)
        ]
        return self._dense(self._pool(g.Relu(g.Concat(*responses, axis=2)), is_real, "max"), "heads/pooler/output")

    def _sentence_embedding(self, hidden: str, is_real: str) -> str:
        g, pooling = self.graph, self.checkpoint.pooling
        x = self._pool(hidden, is_real, pooling.mode)
        if "projection" in self.heads:
            x = self._activate(self._dense(x, "heads/projection"), pooling.activation)
        x = g.Div(x, g.Max(g.ReduceL2(x, axes=[1]), 1e-12)) if pooling.normalize else x
        return g.Slice(x, [0], [pooling.truncate_dim], [1]) if pooling.truncate_dim else x

    def _pool(self, hidden: str, is_real: str, mode: str) -> str:
        g = self.graph
        if mode == "cls":
            return g.Gather(hidden, 0, axis=1)
        if mode == "max":
            return g.ReduceMax(g.Add(hidden, g.Mul(g.Sub(1.0, is_real), _HIDDEN)), axes=[1], keepdims=0)
        total, count = (g.ReduceSum(x, [1], keepdims=0) for x in (g.Mul(hidden, is_real), is_real))
        return g.Div(total, g.Max(count, 1.0))

    def _activate(self, x: str, activation: str) -> str:
        g = self.graph
        if activation == "gelu_erf":
            return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)
        if activation == "gelu_tanh":
            inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
            return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))
        return {"relu": g.Relu, "tanh": g.Tanh, "none": g.Identity}[activation](x)

    def _dense(self, x: str, name: str, scale: float = 1) -> str:
        g, kernel, bias = self.graph, self.weights[f"{name}/kernel"], self.weights[f"{name}/bias"]
        matrix = g.constant(np.reshape(kernel, (-1, bias.size)) * scale, f"{name}/kernel")
        return g.Add(g.MatMul(x, matrix), g.constant(bias * scale, f"{name}/bias"))

    def _norm(self, x: str, name: str) -> str:
        scale, bias = self._weight(f"{name}/scale"), self._weight(f"{name}/bias")
        return self.graph.LayerNormalization(x, scale, bias, epsilon=self.config.norm_epsilon)

    def _weight(self, name: str) -> str:
        return self.graph.constant(self.weights[name], name)
