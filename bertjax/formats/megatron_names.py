"""Megatron's names for the tensors, as rules of the remapping engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertjax.architectures.remap import LAYER, SAME, TRANSPOSE, Ignore, Operation, Rule, Table

# How each checkpoint_version orders the rows of one rank's fused query, key and value: part, head, dimension.
QKV_ORDERS = {0: "phd", 1: "hdp", 2: "hpd", 3: "hpd"}

_EMBEDDING = "language_model.embedding", "embedding"
_STACK = "language_model.encoder", "language_model.transformer", "encoder"
_ATTENTION = "self_attention", "attention"
_NEVER_PREDICTED = -1e4  # padding rows take part in Megatron's softmax


@dataclass(frozen=True)
class MegatronNames:
    """Megatron's names for the tensors, from 2020 to megatron-core, and how its ranks divide them."""

    layers: int
    heads: int
    version: int = 3
    ranks: int = 1
    vocab_size: int | None = None
    """Counts the rows that are real tokens. None keeps them all."""
    padded_size: int = 0
    """Counts the rows to write."""
    has_types: bool = True
    is_post_norm: bool = False

    def table(self) -> Table:
        """Return the rules that map Megatron's tensors to ours, and back."""

        def embedding(name: str) -> tuple[str, ...]:
            return tuple(f"{scope}.{name}_embeddings.weight" for scope in _EMBEDDING)

        def attention(*names: str) -> list[str]:
            return _in_layer("{layer}", *(f"{scope}.{name}" for scope in _ATTENTION for name in names))

        words = *embedding("word"), "word_embeddings_for_head.weight", "output_layer.weight"
        tables = [
            Rule("encoder/embeddings/words", words, self._padding(0), shard_axis=0),
            Rule("encoder/embeddings/positions", embedding("position")),
        ]
        if self.has_types:
            tables.append(Rule("encoder/embeddings/types", embedding("tokentype")))
        fused = attention("query_key_value", "linear_qkv")
        parts = ("query", "key", "value")
        return [
            *tables,
            *self._norms(),
            Rule(LAYER + "/attention/{part}/kernel", _ending(fused, "weight"), self._fusion(), parts, shard_axis=0),
            Rule(LAYER + "/attention/{part}/bias", _ending(fused, "bias"), self._fusion(), parts, shard_axis=0),
            *_dense(f"{LAYER}/attention/output", attention("dense", "linear_proj"), shard_axis=1),
            *_dense(f"{LAYER}/mlp/input", _in_layer("{layer}", "mlp.dense_h_to_4h", "mlp.linear_fc1"), shard_axis=0),
            *_dense(f"{LAYER}/mlp/output", _in_layer("{layer}", "mlp.dense_4h_to_h", "mlp.linear_fc2"), shard_axis=1),
            *_dense("heads/pooler", ["language_model.pooler.dense", "pooler.dense"]),
            *_dense("heads/masked_lm/transform", ["lm_head.dense"]),
            *_norm("heads/masked_lm/norm", ["lm_head.layernorm.", "lm_head.norm.", "lm_head.layer_norm."]),
            Rule(
                "heads/masked_lm/bias",
                ("lm_head.bias", "output_layer.bias"),
                self._padding(_NEVER_PREDICTED),
                shard_axis=0,
            ),
            *_dense("heads/next_sentence", ["binary_head"]),
            *_dense("heads/classifier", ["classification_head"]),
            *_dense("heads/choice", ["multichoice_head"]),
            Ignore("*._extra_state", "Transformer Engine's scaling state"),
        ]

    def _norms(self) -> list[Rule]:
        """Return the rules for the layer norms.

        With the residual taken after each norm, Megatron's layers are BERT's, with every norm one place later.
        """

        def before_attention(layer: object) -> list[str]:
            return _in_layer(layer, "input_layernorm.", "input_norm.", "self_attention.linear_qkv.layer_norm_")

        names = "post_attention_layernorm.", "post_attention_norm.", "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
        before_mlp = _in_layer("{layer}", *names)
        final = [f"{stack}.{name}." for stack in _STACK for name in ("final_layernorm", "final_norm")]
        if not self.is_post_norm:
            norms = {
                f"{LAYER}/attention_norm": before_attention("{layer}"),
                f"{LAYER}/mlp_norm": before_mlp,
                "encoder/final_norm": final,
            }
        else:
            ours = ["encoder/embedding_norm", *(f"encoder/layer_{layer}/mlp_norm" for layer in range(self.layers))]
            theirs = [*map(before_attention, range(self.layers)), final]
            norms = dict(zip(ours, theirs, strict=True)) | {f"{LAYER}/attention_norm": before_mlp}
        rules = []
        for name, spellings in norms.items():
            rules += _norm(name, spellings)
        return rules

    def _fusion(self) -> Operation:
        """Return the operation that splits a fused query, key and value, and joins them again.

        The order holds within each rank's rows, so the rank is an axis too. `...` is a kernel's inputs.
        """
        order = QKV_ORDERS[self.version]
        sizes = {"p": 3, "h": self.heads // self.ranks, "d": -1}

        def read(fused: np.ndarray) -> np.ndarray:
            inputs = fused.shape[1:]
            split = fused.reshape(self.ranks, *(sizes[axis] for axis in order), *inputs)
            return np.einsum(f"r{order}...->p...rhd", split).reshape(3, *inputs, -1)

        def write(parts: np.ndarray) -> np.ndarray:
            inputs = parts.shape[1:-1]
            split = parts.reshape(3, *inputs, self.ranks, sizes["h"], -1)
            return np.einsum(f"p...rhd->r{order}...", split).reshape(-1, *inputs)

        return Operation(read, write)

    def _padding(self, fill: float) -> Operation:
        """Return the operation that cuts the vocabulary's padding rows, and writes them as `fill`."""
        size = self.vocab_size
        if size is None:
            return SAME

        def pad(rows: np.ndarray) -> np.ndarray:
            padding = np.full((self.padded_size - size, *rows.shape[1:]), fill, rows.dtype)
            return np.concatenate([rows, padding])

        return Operation(lambda rows: rows[:size], pad, f"its first {size} rows; any others pad the vocabulary")


def _in_layer(layer: object, *names: str) -> list[str]:
    return [f"{stack}.layers.{layer}.{name}" for stack in _STACK for name in names]


def _ending(modules: Sequence[str], ending: str) -> tuple[str, ...]:
    return tuple(f"{module}.{ending}" for module in modules)


def _dense(ours: str, theirs: Sequence[str], shard_axis: int | None = None) -> list[Rule]:
    """Return the rules for a dense layer."""
    # A layer whose inputs are divided adds its bias after the ranks' sum, so each rank holds the whole bias.
    bias_axis = 0 if shard_axis == 0 else None
    return [
        Rule(f"{ours}/kernel", _ending(theirs, "weight"), TRANSPOSE, shard_axis=shard_axis),
        Rule(f"{ours}/bias", _ending(theirs, "bias"), shard_axis=bias_axis),
    ]


def _norm(ours: str, theirs: Sequence[str]) -> list[Rule]:
    """Return the rules for a layer norm. Each of `theirs` ends in its separator."""
    endings = {"scale": "weight", "bias": "bias"}
    return [Rule(f"{ours}/{leaf}", tuple(name + ending for name in theirs)) for leaf, ending in endings.items()]
