"""Transformers' names for the tensors of BERT and its family, in its PyTorch, Flax and TensorFlow classes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.formats import remap
from bertjax.formats.hf_config import BERT, DISTILBERT, MEGATRON_BERT, ROBERTA, Family
from bertjax.formats.importing import TASK_TYPES
from bertjax.formats.remap import LAYER, SAME, TRANSPOSE, Ignore, Operation, Rule, Table


class Style(NamedTuple):
    """How one of Transformers' backends ends the names."""

    kernel: str = "weight"
    layout: Operation = TRANSPOSE
    scales: tuple[str, ...] = (".weight", ".gamma")
    tables: tuple[str, ...] = ("weight",)
    layer: str = "layer.{layer}"
    masked_lm: str = "cls"
    next_sentence: str = "cls"


TORCH = Style()
FLAX = Style("kernel", SAME, (".scale",), ("embedding",))
KERAS = Style("kernel", SAME, (".gamma",), ("embeddings", "weight"), "layer_._{layer}", "mlm___cls", "nsp___cls")

_BERT_LAYER = {
    "attention/query": "attention.self.query",
    "attention/key": "attention.self.key",
    "attention/value": "attention.self.value",
    "attention/output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp/input": "intermediate.dense",
    "mlp/output": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_LAYERS = {
    MEGATRON_BERT: _BERT_LAYER | {"attention_norm": "attention.ln", "mlp_norm": "ln"},
    DISTILBERT: {
        "attention/query": "attention.q_lin",
        "attention/key": "attention.k_lin",
        "attention/value": "attention.v_lin",
        "attention/output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp/input": "ffn.lin1",
        "mlp/output": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
}


@dataclass(frozen=True)
class Dialect:
    family: Family = BERT
    style: Style = TORCH
    encoder: str = "bert."
    """What stands before the names of the encoder's tensors"""
    head: str | None = None
    """Which of our heads the tensors called `classifier` are"""
    unused_positions: int = 0
    has_task_types: bool = False

    @property
    def outer(self) -> str:
        """What stands before the names of the heads' tensors, such as DataParallel's `module.`."""
        return self.encoder.removesuffix(f"{self.family.scope}.")

    @property
    def closed_scopes(self) -> tuple[str, ...]:
        """Where a tensor that the table lacks would change the outputs."""
        inside = (f"{self.encoder}{part}." for part in ("embeddings", "encoder", "transformer"))
        return *inside, f"{self._masked_lm_names()[2]}."

    def table(self) -> Table:
        style, encoder = self.style, self.encoder
        stack = f"{encoder}{'transformer' if self.family == DISTILBERT else 'encoder'}"
        layer = _LAYERS.get(self.family, _BERT_LAYER)
        modules = {f"{LAYER}/{ours}": f"{stack}.{style.layer}.{theirs}" for ours, theirs in layer.items()}
        if self.family == MEGATRON_BERT:
            modules["encoder/final_norm"] = f"{stack}.ln"
        else:
            modules["encoder/embedding_norm"] = f"{encoder}embeddings.LayerNorm"
        transform, norm, decoder, bias = self._masked_lm_names()
        modules |= {"heads/masked_lm/transform": transform, "heads/masked_lm/norm": norm, **self._heads()}
        return [
            Rule("encoder/embeddings/words", (*self._table("word"), f"{decoder}.weight")),
            Rule("encoder/embeddings/positions", self._table("position"), _skip_rows(self.unused_positions)),
            *([] if self.family == DISTILBERT else [Rule("encoder/embeddings/types", self._table("token_type"))]),
            *([Rule(TASK_TYPES, self._table("task_type"))] if self.has_task_types else []),
            *(rule for ours, theirs in modules.items() for rule in self._module(ours, theirs)),
            Rule("heads/masked_lm/bias", tuple(dict.fromkeys((bias, f"{decoder}.bias")))),
            Ignore(f"{encoder}pooler.dense.*", "unused, as RoBERTa's classifier has a pooling layer of its own"),
            Ignore("*/embeddings/*", "Keras' second copy of the embeddings, which the masked-LM head refers to"),
            Ignore(f"{encoder}embeddings.position_ids", "the buffer 0, 1, 2, ...", _counts_up),
            Ignore(f"{encoder}embeddings.token_type_ids", "a buffer of zeros", lambda tensor: not tensor.any()),
        ]

    def _table(self, kind: str) -> tuple[str, ...]:
        return tuple(f"{self.encoder}embeddings.{kind}_embeddings.{ending}" for ending in self.style.tables)

    def _module(self, ours: str, theirs: str) -> list[Rule]:
        if ours.endswith("norm"):
            return remap.norm(ours, [theirs], self.style.scales, (".bias", ".beta"))
        return remap.dense(ours, f"{theirs}.{self.style.kernel}", f"{theirs}.bias", self.style.layout)

    def _masked_lm_names(self) -> list[str]:
        """Its dense layer, norm, decoder and bias."""
        head, names = (
            f"{self.style.masked_lm}.predictions.",
            ("transform.dense", "transform.LayerNorm", "decoder", "bias"),
        )
        if self.family == DISTILBERT:
            head, names = "vocab_", ("transform", "layer_norm", "projector", "projector.bias")
        elif self.family.scope == ROBERTA.scope:
            head, names = "lm_head.", ("dense", "layer_norm", "decoder", "bias")
        return [self.outer + head + name for name in names]

    def _heads(self) -> dict[str, str]:
        outer = self.outer
        pooler = f"{outer}pre_classifier" if self.family == DISTILBERT else f"{self.encoder}pooler.dense"
        classifier = f"{outer}classifier"
        if self.family.scope == ROBERTA.scope and self.head == "classifier":
            pooler, classifier = f"{classifier}.dense", f"{classifier}.out_proj"
        return {
            "heads/pooler": pooler,
            "heads/next_sentence": f"{outer}{self.style.next_sentence}.seq_relationship",
            "heads/span": f"{outer}qa_outputs",
            **({f"heads/{self.head}": classifier} if self.head not in (None, "span") else {}),
        }


def find_prefix(names: Collection[str], anchor: str = "embeddings.position_embeddings.") -> str:
    """What stands before the names of the encoder's tensors: the model's own scope, and any wrappers around it."""
    prefixes = sorted({name.partition(anchor)[0] for name in names if anchor in name})
    if not prefixes:
        raise BertjaxError(f"this is not a BERT: no tensor has {anchor!r} in its name; found {some(names) or 'none'}")
    if len(prefixes) > 1:
        raise BertjaxError(f"it holds several encoders, under {some(prefixes)}; save one by itself")
    return prefixes[0]


def keras_name(path: str) -> str:
    """Keras files a weight under its top layer, then the model's scope, and then that layer again. Shards do not."""
    layer, *scopes = path.split("/")
    if layer in scopes:
        return ".".join(scopes[scopes.index(layer) :])
    return path if "embeddings" in scopes[1:-1] else path.replace("/", ".")  # a head's copy keeps its path


def _skip_rows(count: int) -> Operation:
    if not count:
        return SAME
    note = f"without its first {count} rows, which come before position 0"
    return Operation(lambda table: table[count:], lambda table: np.pad(table, ((count, 0), (0, 0))), note)


def _counts_up(tensor: np.ndarray) -> bool:
    return np.array_equal(tensor.ravel(), np.arange(tensor.size).astype(tensor.dtype))
