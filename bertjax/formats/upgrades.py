"""What a model folder of an earlier version did not record, and is worked out when it is read."""

import dataclasses
import re

from tokenizers import models

from bertjax.core.checkpoint import Checkpoint
from bertjax.formats import adapter_base
from bertjax.formats.vocabularies import ROBERTA_TOKENS

_NUMBERED = re.compile(r"(LABEL_)?[-+]?[\d.]+")


def upgrade(checkpoint: Checkpoint, version: int) -> Checkpoint:
    if version < 2:
        checkpoint = _with_position_offset(checkpoint)
    if version < 3:
        checkpoint = _with_label_order(_with_shared_base_name(checkpoint))
    return checkpoint


def _with_shared_base_name(checkpoint: Checkpoint) -> Checkpoint:
    """An adapter's base was named by its whole path."""
    if (adapter := checkpoint.adapter) is None:
        return checkpoint
    name, location = adapter_base.names_of(adapter.base)
    return dataclasses.replace(checkpoint, adapter=dataclasses.replace(adapter, base=name, location=location))


def _with_label_order(checkpoint: Checkpoint) -> Checkpoint:
    """Training sorted the names that it found. Sorted names are taken for those, unless they have a known source."""
    task, provenance = checkpoint.task or {}, checkpoint.provenance
    labels = task.get("labels")
    if task.get("name") not in ("classify", "multilabel", "tag") or not isinstance(labels, list):
        return checkpoint
    is_converted = bool(provenance) and not provenance.get("settings")
    if is_converted or "data.labels" in (provenance.get("settings") or {}):
        return checkpoint
    names = [str(label) for label in labels]
    if all(map(_NUMBERED.fullmatch, names)) or names != sorted(names):
        return checkpoint
    return dataclasses.replace(checkpoint, task=task | {"alphabetical": True})


def _with_position_offset(checkpoint: Checkpoint) -> Checkpoint:
    """Version 1 told RoBERTa from BERT by its one token type and its tokenizer. Positions start past the padding id."""
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    if config.type_vocab_size != 1 or tokenizer is None or tokenizer.special.pad != ROBERTA_TOKENS.pad:
        return checkpoint
    pad = tokenizer.backend.token_to_id(tokenizer.special.pad)
    if pad is None or not isinstance(tokenizer.backend.model, models.BPE | models.Unigram):
        return checkpoint
    return dataclasses.replace(checkpoint, config=dataclasses.replace(config, position_offset=pad + 1))
