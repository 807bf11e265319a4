"""PaddleNLP's names for the tensors and settings of BERT and ERNIE."""

from collections.abc import Mapping
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.core.model_config import ModelConfig
from bertjax.formats import bert_config, remap
from bertjax.formats.importing import TASK_TYPES
from bertjax.formats.remap import LAYER, Rule, Table

DECODER = "cls.predictions.decoder"
# Old configs leave out defaults that differ from the weights' sizes, and the weights are right.
_FROM_SHAPES = ("vocab_size", "intermediate_size", "max_positions", "type_vocab_size")


def table(encoder: str, head: str | None, *, types: bool = True, task_types: bool = False) -> Table:
    """`head` is which of ours the tensors called `classifier` are."""
    embeddings, layer = f"{encoder}embeddings", encoder + "encoder.layers.{layer}"
    words = f"{embeddings}.word_embeddings.weight", f"{DECODER}.weight", f"{DECODER}_weight"  # all are [vocab, hidden]
    return [
        Rule("encoder/embeddings/words", words),
        Rule("encoder/embeddings/positions", (f"{embeddings}.position_embeddings.weight",)),
        *([Rule("encoder/embeddings/types", (f"{embeddings}.token_type_embeddings.weight",))] if types else []),
        *([Rule(TASK_TYPES, (f"{embeddings}.task_type_embeddings.weight",))] if task_types else []),
        *_norm("encoder/embedding_norm", f"{embeddings}.layer_norm"),
        *_dense(f"{LAYER}/attention/query", f"{layer}.self_attn.q_proj"),
        *_dense(f"{LAYER}/attention/key", f"{layer}.self_attn.k_proj"),
        *_dense(f"{LAYER}/attention/value", f"{layer}.self_attn.v_proj"),
        *_dense(f"{LAYER}/attention/output", f"{layer}.self_attn.out_proj"),
        *_norm(f"{LAYER}/attention_norm", f"{layer}.norm1"),
        *_dense(f"{LAYER}/mlp/input", f"{layer}.linear1"),
        *_dense(f"{LAYER}/mlp/output", f"{layer}.linear2"),
        *_norm(f"{LAYER}/mlp_norm", f"{layer}.norm2"),
        *_dense("heads/pooler", f"{encoder}pooler.dense"),
        *_dense("heads/masked_lm/transform", "cls.predictions.transform"),
        *_norm("heads/masked_lm/norm", "cls.predictions.layer_norm"),
        Rule("heads/masked_lm/bias", (f"{DECODER}_bias", f"{DECODER}.bias")),
        *_dense("heads/next_sentence", "cls.seq_relationship"),
        *(_dense(f"heads/{head}", "classifier") if head else []),
    ]


def flatten_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """The old `model_config.json` nests the encoder's settings in the task model's. The outer ones win."""
    arguments = values.get("init_args")
    nested = [*(arguments if isinstance(arguments, list) else ()), values.get("bert"), values.get("ernie")]
    inner = {key: value for one in nested if isinstance(one, dict) for key, value in one.items()}
    return inner | dict(values) | {"encoder_class": inner.get("init_class", values.get("init_class"))}


def is_ernie(values: Mapping[str, Any], encoder: str) -> bool:
    """Refuses every other model that has the same tensor names."""
    kind = values.get("model_type") or values.get("encoder_class") or encoder.removesuffix(".") or "bert"
    family = str(kind).lower().removesuffix("model").partition("for")[0]
    if family not in ("bert", "ernie"):
        raise BertjaxError(f"the model is a {kind}; from PaddleNLP, bertjax reads BERT and ERNIE")
    return family == "ernie"


def read_config(values: Mapping[str, Any], ernie: bool) -> dict[str, Any]:
    """The fields of `ModelConfig` that a flattened config gives."""
    bert_config.check(values, {"fuse": False})
    stated = {key: value for key, value in bert_config.read(values).items() if key not in _FROM_SHAPES}
    if ernie:  # its class reads neither layer_norm_eps nor pool_act
        return stated | {"norm_epsilon": ModelConfig.norm_epsilon}
    return stated | {"pooler_activation": "tanh" if values.get("pool_act", "tanh") == "tanh" else "none"}


def write_config(config: ModelConfig) -> dict[str, Any]:
    pool_act = "tanh" if config.pooler_activation == "tanh" else "linear"
    return {"model_type": "bert", **bert_config.write(config), "pool_act": pool_act, "fuse": False}


def _dense(ours: str, theirs: str) -> list[Rule]:
    return remap.dense(ours, f"{theirs}.weight", f"{theirs}.bias")


def _norm(ours: str, theirs: str) -> list[Rule]:
    return remap.norm(ours, [theirs], [".weight"], [".bias"])
