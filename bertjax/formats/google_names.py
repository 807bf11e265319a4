"""The variable names of google-research/bert."""

from bertjax.formats import remap
from bertjax.formats.remap import LAYER, TRANSPOSE, Ignore, Rule, Table

_LAYER = "bert/encoder/layer_{layer}"
_VARIABLE_ENDINGS = ("kernel", "bias", "gamma", "beta", "_embeddings", "output_weights")
_TRAINING_STATE = ("global_step", "beta[12]_power*", "*loss_scale*", "*good_steps", "*bad_steps")


def _dense(ours: str, theirs: str) -> list[Rule]:
    return remap.dense(ours, f"{theirs}/kernel", f"{theirs}/bias")


def _norm(ours: str, theirs: str) -> list[Rule]:
    return remap.norm(ours, [f"{theirs}/LayerNorm"], ["/gamma"], ["/beta"])


def _output(ours: str, scope: str) -> list[Rule]:
    """Unlike a `kernel`, these are [out, in]."""
    return remap.dense(ours, f"{scope}output_weights", f"{scope}output_bias", TRANSPOSE)


TABLE: Table = [
    Rule("encoder/embeddings/words", ("bert/embeddings/word_embeddings",)),
    Rule("encoder/embeddings/positions", ("bert/embeddings/position_embeddings",)),
    Rule("encoder/embeddings/types", ("bert/embeddings/token_type_embeddings",)),
    *_norm("encoder/embedding_norm", "bert/embeddings"),
    *_dense(f"{LAYER}/attention/query", f"{_LAYER}/attention/self/query"),
    *_dense(f"{LAYER}/attention/key", f"{_LAYER}/attention/self/key"),
    *_dense(f"{LAYER}/attention/value", f"{_LAYER}/attention/self/value"),
    *_dense(f"{LAYER}/attention/output", f"{_LAYER}/attention/output/dense"),
    *_norm(f"{LAYER}/attention_norm", f"{_LAYER}/attention/output"),
    *_dense(f"{LAYER}/mlp/input", f"{_LAYER}/intermediate/dense"),
    *_dense(f"{LAYER}/mlp/output", f"{_LAYER}/output/dense"),
    *_norm(f"{LAYER}/mlp_norm", f"{_LAYER}/output"),
    *_dense("heads/pooler", "bert/pooler/dense"),
    *_dense("heads/masked_lm/transform", "cls/predictions/transform/dense"),
    *_norm("heads/masked_lm/norm", "cls/predictions/transform"),
    Rule("heads/masked_lm/bias", ("cls/predictions/output_bias",)),
    *_output("heads/next_sentence", "cls/seq_relationship/"),
    *_output("heads/span", "cls/squad/"),
    *_output("heads/classifier", ""),
    # Every optimizer names a slot after its variable: kernel/adam_m, kernel/Adam_1, kernel/LAMB.
    *(Ignore(f"*{ending}/*", "an optimizer slot") for ending in _VARIABLE_ENDINGS),
    *(Ignore(pattern, "training state") for pattern in _TRAINING_STATE),
]
