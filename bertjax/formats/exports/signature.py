"""What an exported model takes and gives, under Transformers' names, and the JAX function that computes it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bertjax.core.batch import Batch
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.schema import heads_in, unflatten, with_heads
from bertjax.formats.exports.unpooled import Unpooled, unpooled_prompts
from bertjax.nn.bert import Bert

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
PLATFORMS = ("cpu", "cuda", "tpu")
ANSWERING = {"classifier", "choice", "tagger", "span"}
_GENERAL, _PRETRAINING = {"pooler", "projection"}, {"masked_lm", "next_sentence"}

Axes = tuple[str | int, ...]


def serving(checkpoint: Checkpoint, wanted: Sequence[str]) -> Checkpoint:
    """With those of the `wanted` heads that an export can run. An encoder for general use keeps what pools it."""
    names = set(wanted) & {*ANSWERING, *_GENERAL, *_PRETRAINING}
    if not names & ANSWERING:
        names = _GENERAL | (_PRETRAINING if "masked_lm" in names else {"discriminator"} & set(wanted))
    # There is one output called `logits`. The first answering head gets it, and multiple choice has no other outputs.
    if first := next((name for name in wanted if name in ANSWERING - {"span"}), None):
        others = ANSWERING | _PRETRAINING if first == "choice" else {"classifier", "choice", "tagger", "masked_lm"}
        names -= others - {first}
    heads = tuple(head for head in heads_in(checkpoint.params) if head.name in names)
    return dataclasses.replace(checkpoint, params=with_heads(checkpoint.params, heads))


def input_axes(checkpoint: Checkpoint) -> tuple[str, ...]:
    return ("batch", "choices", "length") if "choice" in checkpoint.heads else ("batch", "length")


def output_axes(checkpoint: Checkpoint) -> dict[str, Axes]:
    heads, config = dict(heads_in(checkpoint.params)), checkpoint.config
    by_head: dict[str, dict[str, Axes]] = {
        "classifier": {"logits": ("batch", heads.get("classifier", 0))},
        "choice": {"logits": ("batch", "choices")},
        "tagger": {"logits": ("batch", "length", heads.get("tagger", 0))},
        "span": {"start_logits": ("batch", "length"), "end_logits": ("batch", "length")},
        "masked_lm": {"logits": ("batch", "length", config.vocab_size)},
        "discriminator": {"logits": ("batch", "length")},
        "next_sentence": {"seq_relationship_logits": ("batch", 2)},
    }
    outputs = {name: axes for head, own in by_head.items() if head in heads for name, axes in own.items()}
    if not heads.keys() & ANSWERING:
        outputs["last_hidden_state"] = ("batch", "length", config.hidden_size)
        outputs |= {"pooler_output": ("batch", config.hidden_size)} if "pooler" in heads else {}
        outputs["sentence_embedding"] = ("batch", checkpoint.pooling.width(heads.get("projection", config.hidden_size)))
    return outputs


def length_constraint(checkpoint: Checkpoint) -> str:
    return f"length <= {checkpoint.config.max_positions}"


def function(checkpoint: Checkpoint) -> jax.stages.Wrapped:
    """From the weights by name and the inputs by name, to the outputs. It is float32 on every device."""
    bert = Bert(checkpoint.config, heads_in(checkpoint.params), pooling=checkpoint.pooling)
    names, unpooled = output_axes(checkpoint), unpooled_prompts(checkpoint)

    @jax.jit
    def serve(weights: Mapping[str, Array], inputs: Mapping[str, Array]) -> dict[str, Array]:
        *outer, length = inputs["input_ids"].shape
        ids, mask, types = (inputs[name].reshape(-1, length) for name in INPUTS)
        positions, starts = jnp.broadcast_to(jnp.arange(length), ids.shape), jnp.zeros(ids.shape[0], jnp.int32)
        batch = Batch(ids, types, positions, (mask != 0).astype(jnp.int32), starts)
        if unpooled:
            batch = batch._replace(prompt_lengths=_prompt_lengths(batch, unpooled))
        outputs: Any = bert.apply({"params": unflatten(weights)}, batch)
        if len(outer) == 2:
            return {"logits": outputs.logits.reshape(outer)}
        return {name: getattr(outputs, name.replace("seq_relationship", "nsp")) for name in names}

    return serve


def _prompt_lengths(batch: Batch, unpooled: Sequence[Unpooled]) -> Array:
    """A row's last token is always pooled."""
    counts = jnp.zeros_like(batch.starts)
    for prompt in unpooled:
        size = len(prompt.start)
        first = jnp.pad(batch.token_ids, ((0, 0), (0, size)), constant_values=-1)[:, :size]
        counts = jnp.where((first == jnp.array(prompt.start)).all(1), prompt.length, counts)
    return jnp.clip(batch.sequence_ids.sum(1) - 1, 0, counts)
