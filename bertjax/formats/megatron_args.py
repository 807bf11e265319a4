"""The command-line arguments that Megatron-LM saves with a checkpoint."""

from collections.abc import Mapping
from typing import Any

from bertjax.core.model_config import ModelConfig
from bertjax.formats import bert_config

POST_NORM = "apply_residual_connection_post_layernorm"
TRUE_VOCAB_SIZE = "unpadded_vocab_size"  # ours: Megatron asks its tokenizer
LOWERCASE = {"BertWordPieceLowerCase": True, "BertWordPieceCase": False}
VOCAB_MULTIPLE = 128

_KEYS = {
    "hidden_size": "hidden_size",
    "num_layers": "num_layers",
    "num_heads": "num_attention_heads",
    "norm_epsilon": "layernorm_epsilon",
    "dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
    "init_std": "init_method_std",
}
_REQUIRED = {
    "position_embedding_type": "learned_absolute",
    "use_rotary_position_embeddings": False,
    "normalization": "LayerNorm",
    "apply_layernorm_1p": False,
    "layernorm_zero_centered_gamma": False,
    "swiglu": False,
    "squared_relu": False,
    "quick_geglu": False,
    "group_query_attention": False,
}


def read(args: Mapping[str, Any], version: int, is_core: bool) -> dict[str, Any]:
    """The fields of `ModelConfig` that `args` gives. The oldest checkpoints have no args, and get the defaults."""
    bert_config.check(args, _REQUIRED)
    stated = {ours: args[theirs] for ours, theirs in _KEYS.items() if args.get(theirs) is not None}
    # The fused kernel computes the tanh GELU, in the layers only. It came, switched on, just before version 1.
    is_fused, is_openai = args.get("bias_gelu_fusion", not args and version > 0), args.get("openai_gelu")
    layers = "gelu_tanh" if is_fused or is_openai else "gelu_erf"
    head = "gelu_tanh" if is_openai and not is_core else "gelu_erf"
    return stated | {
        "activation": layers,
        "masked_lm_activation": None if head == layers else head,
        "norm_epsilon": stated.get("norm_epsilon") or args.get("norm_epsilon") or 1e-5,
        "norm_position": "post" if args.get(POST_NORM) and not is_core else "pre",  # megatron-core ignores the flag
        "classifier_dropout": stated.get("dropout", ModelConfig.dropout),
    }


def write(config: ModelConfig, padded_size: int) -> dict[str, Any]:
    is_tanh, head = config.activation == "gelu_tanh", config.masked_lm_activation or config.activation
    return {theirs: getattr(config, ours) for ours, theirs in _KEYS.items()} | {
        "norm_epsilon": config.norm_epsilon,
        "ffn_hidden_size": config.intermediate_size,
        "kv_channels": config.head_size,
        "max_position_embeddings": config.max_positions,
        "seq_length": config.max_positions,
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
        "padded_vocab_size": padded_size,
        TRUE_VOCAB_SIZE: config.vocab_size,
        "openai_gelu": is_tanh and head == "gelu_tanh",
        "bias_gelu_fusion": is_tanh and head != "gelu_tanh",
        POST_NORM: config.norm_position == "post",
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }


def parallel_sizes(args: Mapping[str, Any]) -> tuple[Any, Any]:
    """How many tensor-parallel ranks and pipeline stages wrote the checkpoint; None where it does not say."""
    ranks = args.get("tensor_model_parallel_size", args.get("model_parallel_size"))
    return ranks, args.get("pipeline_model_parallel_size")
