"""`bertjax.convert` and `bertjax.inspect`. Neither imports JAX."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.base.settings import dotted
from bertjax.base.storage import PathName
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.run_config import read_run_config
from bertjax.core.schema import flatten, heads_in
from bertjax.formats import targets, tokenizer_writer
from bertjax.formats.detect import read_checkpoint


def convert(
    source: PathName,
    destination: PathName,
    to: str = "native",
    *,
    force: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint of any supported format as native, hf, torch, tf1, paddle or megatron.

    The folder appears whole or not at all. `force` replaces the model in a folder that is not empty, and keeps its
    other files. `overrides` are `architecture.*` and `tokenizer.*` config keys.
    """
    folder = Path(destination).expanduser()
    targets.check(folder, to, force)
    checkpoint = _read(source, overrides)
    if not checkpoint.params:
        raise BertjaxError(f"{source} is a preset or a config, and has no weights to convert")
    if to != "native" and checkpoint.config.has_textcnn:
        raise BertjaxError(f"{to} cannot hold this model: only the native format has a place for a TextCNN")
    targets.write(checkpoint, folder, to, force)


def inspect(source: PathName, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A checkpoint's format, architecture, heads and tokenizer, and what becomes of each of its tensors."""
    checkpoint = _read(source, overrides)
    tokenizer = checkpoint.tokenizer
    return {
        "format": checkpoint.format,
        "architecture": dataclasses.asdict(checkpoint.config),
        "parameters": sum(tensor.size for tensor in flatten(checkpoint.params).values()),
        "heads": [head.name for head in heads_in(checkpoint.params)],
        "task": checkpoint.task,
        "tokenizer": tokenizer
        and {
            "kind": type(tokenizer.backend.model).__name__,
            "tokens": tokenizer.vocab_size,
            "lowercase": tokenizer_writer.lowercases(tokenizer),
        },
        "pooling": dataclasses.asdict(checkpoint.pooling),
        "max_length": checkpoint.max_length,
        "tensors": [
            {"name": name, "shape": list(fate.shape), "used_as": list(fate.used_as), "note": fate.note}
            for name, fate in sorted(checkpoint.fates.items())
        ],
    }


def _read(source: PathName, overrides: Mapping[str, Any] | None) -> Checkpoint:
    run = read_run_config(overrides)
    if unused := [key for key in dotted(overrides or {}) if not key.startswith(("architecture.", "tokenizer."))]:
        raise BertjaxError(f"only architecture.* and tokenizer.* keys apply to a checkpoint, not {some(unused)}")
    return read_checkpoint(os.fspath(source), run.architecture, run.tokenizer)
