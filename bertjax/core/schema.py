"""The one parameter tree: each tensor's name, shape and role.

The tree is `{"encoder": ..., "heads": {name: ...}}`, the same on disk, in memory and in the optimizer. Kernels are
`[in, out]`. Validation and fresh weights are driven from here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from bertjax.base.errors import BertjaxError, some
from bertjax.core.model_config import ModelConfig, Pooling

Params = dict[str, Any]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    role: Literal["kernel", "embedding", "scale", "bias"]


class Head(NamedTuple):
    """One of bertjax's own heads.

    Args:
        name: pooler, classifier, tagger, choice, span, masked_lm, next_sentence, discriminator or projection.
        outputs: The width of a classifier, a tagger or a projection.

    Examples:
        >>> heads = bertjax.Head("pooler"), bertjax.Head("classifier", 3)
    """

    name: str
    outputs: int = 0


@dataclass(frozen=True)
class FlaxHead:
    """A task's own head. Its result is `outputs.head_outputs[name]`, and its parameters `params["heads"][name]`.

    Args:
        name: An identifier that none of bertjax's own heads has.
        module: A Flax module, called with the `Outputs` of the encoder and the other heads, and the `Batch`. It has
            the "dropout" stream only in training, so `self.has_rng("dropout")` tells it which.

    Examples:
        >>> class Score(flax.linen.Module):
        ...     @flax.linen.compact
        ...     def __call__(self, outputs, batch):
        ...         return flax.linen.Dense(1)(outputs.sentence_embedding)
        >>> heads = (bertjax.FlaxHead("score", Score()),)
    """

    name: str
    module: Any

    def __post_init__(self) -> None:
        if self.name in BUILT_IN_HEADS or not self.name.isidentifier():
            raise BertjaxError(f"a FlaxHead needs an identifier of its own for a name, not {self.name!r}")


Heads = tuple[Head | FlaxHead, ...]
POOLER, MASKED_LM, NEXT_SENTENCE = Head("pooler"), Head("masked_lm"), Head("next_sentence")
ATTENTION_POOLING, RELATION, MGIMN = Head("attention_pooling"), Head("relation"), Head("mgimn")
_OF_ANY_WIDTH = ("classifier", "tagger", "projection")
_ON_THE_POOLER = ("classifier", "choice", "next_sentence")
BUILT_IN_HEADS = {
    *_OF_ANY_WIDTH,
    *_ON_THE_POOLER,
    "pooler",
    "masked_lm",
    "discriminator",
    "span",
    "attention_pooling",
    "relation",
    "mgimn",
}


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The tree's leaves by their slash-joined names."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update({f"{key}/{name}": leaf for name, leaf in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def unflatten(flat: Mapping[str, Any]) -> Params:
    tree: Params = {}
    for name, leaf in flat.items():
        *parents, last = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = leaf
    return tree


def schema(config: ModelConfig, heads: Heads = (), pooling: Pooling = Pooling()) -> dict[str, Spec]:
    """Every parameter of this encoder with these heads, by name. Only Flax knows those of a `FlaxHead`."""
    specs = {head.name: _head(config, head) for head in heads if isinstance(head, Head)}
    if width := widths(heads).get("projection"):
        specs["projection"] = _projection(config.hidden_size, *(layer[0] for layer in pooling.inner_layers), width)
    return flatten({"encoder": _encoder(config), "heads": specs})


def inner_widths(params: Params) -> list[int]:
    """Of the projection head's dense layers before its last."""
    head = params.get("heads", {}).get("projection", {})
    return [head[name]["bias"].size for index in range(len(head)) if "bias" in head.get(name := f"inner_{index}", ())]


def widths(heads: Heads) -> dict[str, int]:
    return {head.name: head.outputs for head in heads if isinstance(head, Head)}


def heads_in(params: Params) -> tuple[Head, ...]:
    """The heads that a parameter tree holds."""
    return tuple(
        Head(name, head["bias"].size if name in _OF_ANY_WIDTH and "bias" in head else 0)
        for name, head in sorted(params.get("heads", {}).items())
    )


def with_heads(params: Params, heads: Heads) -> Params:
    """The encoder and those of `heads` that the tree holds."""
    wanted = {head if isinstance(head, Head) else Head(head.name) for head in heads}
    kept = {head.name: params["heads"][head.name] for head in heads_in(params) if head in wanted}
    return {"encoder": params["encoder"]} | ({"heads": kept} if kept else {})


def validate(params: Params, config: ModelConfig, source: object, task: Mapping[str, Any] | None = None) -> None:
    """Raise unless `params` is exactly an encoder of this config with whole heads. A task may bring its own."""
    if task:
        known = {name: head for name, head in params.get("heads", {}).items() if name in BUILT_IN_HEADS}
        params = params | {"heads": known}
    found, heads = flatten(params), heads_in(params)
    if config.distinct_layers > len(found):
        raise BertjaxError(f"{source} has too few tensors for {config.num_layers} layers")
    needs_pooler = any(head.name in _ON_THE_POOLER for head in heads)
    pooling = Pooling(inner_layers=tuple((width, "none", True) for width in inner_widths(params)))
    expected = schema(config, (*heads, POOLER) if needs_pooler else heads, pooling)
    if missing := [name for name in expected if name not in found]:
        raise BertjaxError(f"{source} lacks the tensors {some(missing)}")
    if extra := [name for name in found if name not in expected]:
        raise BertjaxError(f"{source} has tensors that its config has no place for: {some(extra)}")
    for name, spec in expected.items():
        if found[name].shape != spec.shape:
            raise BertjaxError(f"{source}: {name} has shape {found[name].shape}, but the config needs {spec.shape}")


def _dense(inputs: int, outputs: int, bias: bool = True) -> Params:
    return {"kernel": Spec((inputs, outputs), "kernel")} | _bias(outputs, bias)


def _bias(size: int, is_present: bool) -> Params:
    return {"bias": Spec((size,), "bias")} if is_present else {}


def _norm(config: ModelConfig, size: int) -> Params:
    return {"scale": Spec((size,), "scale")} | _bias(size, config.norm_bias and config.norm == "layer")


def _encoder(config: ModelConfig) -> Params:
    hidden, width = config.hidden_size, config.table_width
    positions = config.max_positions if config.position_embedding == "learned" else 0
    tables = {"words": config.vocab_size, "positions": positions, "types": config.type_vocab_size}
    encoder: Params = {"embeddings": {name: Spec((size, width), "embedding") for name, size in tables.items() if size}}
    if config.norm_position != "pre":
        encoder["embedding_norm"] = _norm(config, width)
    if config.norm_position != "post":
        encoder["final_norm"] = _norm(config, hidden)
    if config.embedding_size:
        encoder["embedding_projection"] = _dense(width, hidden)
    if config.relative_attention == "bias":
        encoder["relative"] = {"table": Spec((config.relative_buckets, config.num_heads), "embedding")}
    if config.relative_attention == "disentangled":
        table = {"table": Spec((config.relative_buckets, hidden), "embedding")}
        encoder["relative"] = table | {"norm": _norm(config, hidden)}
    return encoder | {f"layer_{index}": _layer(config, index) for index in range(config.distinct_layers)}


def _layer(config: ModelConfig, index: int) -> Params:
    hidden, inner, shared = config.hidden_size, config.intermediate_size, config.kv_heads * config.head_size
    projections = {"query": hidden, "key": shared, "value": shared, "output": hidden}
    inputs = ("gate", "input") if config.gated_mlp else ("input",)
    return {
        "attention": {name: _dense(hidden, width, config.attention_bias) for name, width in projections.items()},
        "attention_norm": _norm(config, hidden) if config.has_attention_norm(index) else {},
        "mlp": {name: _dense(hidden, inner, config.mlp_bias) for name in inputs}
        | {"output": _dense(inner, hidden, config.mlp_bias)},
        "mlp_norm": _norm(config, hidden),
    }


def _transform(config: ModelConfig, width: int) -> Params:
    return {"transform": _dense(config.hidden_size, width, config.head_bias), "norm": _norm(config, width)}


def _masked_lm(config: ModelConfig) -> Params:
    """A tied decoder is the word table."""
    transform = {} if config.head_transform == "none" else _transform(config, config.table_width)
    decoder = {} if config.tied_decoder else {"output": _dense(config.table_width, config.vocab_size, bias=False)}
    return transform | decoder | _bias(config.vocab_size, config.decoder_bias)


def _textcnn(config: ModelConfig) -> Params:
    hidden, filters = config.hidden_size, config.cnn_filters
    convolutions = {
        f"conv_{index}": {"kernel": Spec((1, width, hidden, filters), "kernel"), "bias": Spec((filters,), "bias")}
        for index, width in enumerate(config.cnn_widths)
    }
    return convolutions | {"output": _dense(len(convolutions) * filters, hidden)}


def _projection(*sizes: int) -> Params:
    *inner, last = map(_dense, sizes, sizes[1:])
    return last | {f"inner_{index}": layer for index, layer in enumerate(inner)}


def _head(config: ModelConfig, head: Head) -> Params:
    hidden = config.hidden_size
    transform = _transform(config, hidden) if config.head_transform == "all" else {}
    match head.name:
        case "pooler":
            return _textcnn(config) if config.pooler == "textcnn" else transform or _dense(hidden, hidden)
        case "masked_lm":
            return _masked_lm(config)
        case "discriminator":
            return {"hidden": _dense(hidden, hidden), "output": _dense(hidden, 1)}
        case "tagger":
            return transform | _dense(hidden, head.outputs)
        case "span":
            return transform | _dense(hidden, 2)
        case "next_sentence":
            return _dense(hidden, 2)
        case "choice":
            return _dense(hidden, 1)
        case "attention_pooling":
            score = {"kernel": Spec((hidden, 1), "kernel")}  # a softmax would cancel its bias
            return {"hidden": _dense(hidden, hidden), "score": score, "output": _dense(hidden, hidden)}
        case "relation":
            return {"hidden": _dense(4 * hidden, 4 * hidden), "output": _dense(4 * hidden, 1)}
        case "mgimn":
            widths = {"fuse": 10 * hidden, "compare": 4 * hidden, "hidden": 2 * hidden}
            return {name: _dense(width, hidden) for name, width in widths.items()} | {"output": _dense(hidden, 1)}
        case name if name in _OF_ANY_WIDTH:
            return _dense(hidden, head.outputs)
    raise BertjaxError(f"unknown head {head.name!r}; a newer bertjax may know it")
