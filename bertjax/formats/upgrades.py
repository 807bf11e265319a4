"""What a model folder of an earlier version did not record, and is worked out when it is read.

A key that an earlier version lacks, and that is not named here, has its default.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import models

from bertjax.core.checkpoint import Checkpoint
from bertjax.core.privacy import without_paths
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats import adapter_base
from bertjax.formats.vocabularies import ROBERTA_TOKENS

RENAMED_RERANK = "custom_rerank"
"""What a user's own task called `rerank` is now called, since bertjax has taken that name."""

_RERANK_FIELDS = {"name", "labels", "activation", "is_logit"}
_NUMBERED = re.compile(r"(LABEL_)?[-+]?[\d.]+")


def upgrade(checkpoint: Checkpoint, version: int) -> Checkpoint:
    """Return the model of a folder of this version, as today's version would have stored it."""
    if version < 2:
        checkpoint = _with_position_offset(checkpoint)
        if checkpoint.task and checkpoint.task.get("name") == "rerank":  # bertjax had no such task yet
            checkpoint = dataclasses.replace(checkpoint, task=checkpoint.task | {"name": RENAMED_RERANK})
    if version < 3:
        checkpoint = _with_shared_base_name(checkpoint)
        checkpoint = _with_label_order(checkpoint)
        if checkpoint.task:
            checkpoint = dataclasses.replace(checkpoint, task=upgrade_task(checkpoint.task, checkpoint.tokenizer))
    return checkpoint


def upgrade_provenance(provenance: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return the values of a `provenance.json` of this version, as today's version would have them."""
    if version < 2:
        return without_paths(provenance)
    return dict(provenance)


def upgrade_task(task: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return a task that the first or second release stored, in any format, with what it did not record."""
    name = task.get("name")
    fields = {key for key in task if not key.startswith("data.")}
    if name == "rerank" and not fields <= _RERANK_FIELDS:
        return {**task, "name": RENAMED_RERANK}
    if name == "tag" and tokenizer and tokenizer.special == ROBERTA_TOKENS:
        return {"skips_lone_space": True, **task}
    return dict(task)


def _with_shared_base_name(checkpoint: Checkpoint) -> Checkpoint:
    """Give the adapter's base a name that is safe to share, in place of its whole path."""
    adapter = checkpoint.adapter
    if adapter is None:
        return checkpoint
    name, location = adapter_base.names_of(adapter.base)
    return dataclasses.replace(checkpoint, adapter=dataclasses.replace(adapter, base=name, location=location))


def _with_label_order(checkpoint: Checkpoint) -> Checkpoint:
    """Take sorted labels for those that training sorted, unless the provenance shows where their order came from."""
    task = checkpoint.task or {}
    labels = task.get("labels")
    if task.get("name") not in ("classify", "multilabel", "tag") or not isinstance(labels, list):
        return checkpoint
    settings = checkpoint.provenance.get("settings") or {}
    is_converted = bool(checkpoint.provenance) and not settings
    if is_converted or "data.labels" in settings:
        return checkpoint
    names = [str(label) for label in labels]
    if all(map(_NUMBERED.fullmatch, names)) or names != sorted(names):
        return checkpoint
    return dataclasses.replace(checkpoint, task=task | {"alphabetical": True})


def _with_position_offset(checkpoint: Checkpoint) -> Checkpoint:
    """Start a RoBERTa's positions past its padding id. Version 1 knew one by its one token type and its tokenizer."""
    config = checkpoint.config
    tokenizer = checkpoint.tokenizer
    if config.type_vocab_size != 1 or tokenizer is None or tokenizer.special.pad != ROBERTA_TOKENS.pad:
        return checkpoint
    pad_id = tokenizer.backend.token_to_id(tokenizer.special.pad)
    if pad_id is None or not isinstance(tokenizer.backend.model, models.BPE | models.Unigram):
        return checkpoint
    return dataclasses.replace(checkpoint, config=dataclasses.replace(config, position_offset=pad_id + 1))
