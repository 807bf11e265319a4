"""keras-bert's layers, which are numbered from 1, and their settings."""

from collections.abc import Mapping
from typing import Any

from bertjax.base.errors import BertjaxError, about
from bertjax.formats import bert_config, remap
from bertjax.formats.remap import LAYER, Ignore, Rule, Table

_ATTENTION, _MLP = "Encoder-{layer + 1}-MultiHeadSelfAttention", "Encoder-{layer + 1}-FeedForward"
WORDS = "Embedding-Token/embeddings"
# What a file of weights alone is taken to have. keras-bert's GELU has been the tanh one since June 2020.
DEFAULTS = {"activation": "gelu_tanh", "norm_epsilon": 1e-14, "attention_dropout": 0.0}
_ACTIVATIONS = {"gelu": "gelu_tanh", "gelu_fallback": "gelu_tanh", "gelu_tensorflow": "gelu_erf", "relu": "relu"}


def _dense(ours: str, layer: str, letter: str | None = None) -> list[Rule]:
    if letter is None:
        return remap.dense(ours, f"{layer}/kernel", f"{layer}/bias")
    return remap.dense(ours, f"{layer}/{layer}_W{letter}", f"{layer}/{layer}_b{letter}")


def _norm(ours: str, layer: str) -> list[Rule]:
    return remap.norm(ours, [f"{layer}-Norm"], ["/gamma"], ["/beta"])


TABLE: Table = [
    Rule("encoder/embeddings/words", (WORDS,)),
    Rule("encoder/embeddings/positions", ("Embedding-Position/embeddings",)),
    Rule("encoder/embeddings/types", ("Embedding-Segment/embeddings",)),
    *_norm("encoder/embedding_norm", "Embedding"),
    *_dense(f"{LAYER}/attention/query", _ATTENTION, "q"),
    *_dense(f"{LAYER}/attention/key", _ATTENTION, "k"),
    *_dense(f"{LAYER}/attention/value", _ATTENTION, "v"),
    *_dense(f"{LAYER}/attention/output", _ATTENTION, "o"),
    *_norm(f"{LAYER}/attention_norm", _ATTENTION),
    *_dense(f"{LAYER}/mlp/input", _MLP, "1"),
    *_dense(f"{LAYER}/mlp/output", _MLP, "2"),
    *_norm(f"{LAYER}/mlp_norm", _MLP),
    *_dense("heads/pooler", "NSP-Dense"),
    *_dense("heads/masked_lm/transform", "MLM-Dense"),
    *_norm("heads/masked_lm/norm", "MLM"),
    Rule("heads/masked_lm/bias", ("MLM-Sim/bias",)),
    *_dense("heads/next_sentence", "NSP"),
    Ignore("optimizer_weights/*", "optimizer state"),
]


def plain_name(path: str) -> str:
    """The layer and the weight. The scope between them gains a number for each model that a session has built."""
    parts = path.split("/")
    return path if parts[0] == "optimizer_weights" else f"{parts[0]}/{parts[-1]}"


def read_config(layers: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The fields of `ModelConfig` that the layers' configs give."""
    attention, mlp = (layers.get(name.replace("{layer + 1}", "1")) for name in (_ATTENTION, _MLP))
    if attention is None or mlp is None:
        return dict(DEFAULTS)
    with about("its attention is not BERT's"):
        bert_config.check(attention, {"activation": "linear", "history_only": False})
    activation = str(mlp.get("activation"))
    if activation not in _ACTIVATIONS:
        raise BertjaxError(f"its feed-forward activation is {activation!r}, which is not supported")
    dropout = layers.get("Embedding-Dropout", {}).get("rate", 0.0)
    return DEFAULTS | {
        "num_heads": attention.get("head_num"),
        "activation": _ACTIVATIONS[activation],
        "norm_epsilon": layers.get("Embedding-Norm", {}).get("epsilon") or DEFAULTS["norm_epsilon"],
        "dropout": dropout,
        "classifier_dropout": dropout,
    }
