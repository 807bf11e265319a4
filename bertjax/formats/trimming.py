"""Leaving out the parts of a checkpoint that the user does not want."""

import dataclasses

import numpy as np

from bertjax.core.checkpoint import Checkpoint, Fate
from bertjax.core.run_config import ArchitectureOverrides
from bertjax.core.schema import flatten, unflatten

_POSITIONS = "encoder/embeddings/positions"


def trim(checkpoint: Checkpoint, wanted: ArchitectureOverrides) -> Checkpoint:
    tensors, fates, task = flatten(checkpoint.params), dict(checkpoint.fates), checkpoint.task
    if wanted.max_positions and tensors.get(_POSITIONS, np.zeros(0)).shape[:1] > (wanted.max_positions,):
        tensors[_POSITIONS] = tensors[_POSITIONS][: wanted.max_positions]
        for name, fate in fates.items():
            if _POSITIONS in fate.used_as:
                notes = filter(None, (fate.note, f"cut to {wanted.max_positions} positions"))
                fates[name] = fate._replace(note="; ".join(notes))

    def drop(heads: tuple[str, ...], reason: str) -> None:
        prefixes = tuple(f"heads/{head}/" for head in heads)
        for name in [name for name in tensors if name.startswith(prefixes)]:
            del tensors[name]
        for name, fate in fates.items():
            if any(ours.startswith(prefixes) for ours in fate.used_as):
                fates[name] = Fate(fate.shape, note=reason)

    if not wanted.pretraining_heads:
        drop(("masked_lm", "next_sentence"), "architecture.pretraining_heads is false")
        task = None if task and task.get("name") == "pretrain" else task
    if wanted.pooler not in (None, checkpoint.config.pooler):
        drop(("pooler", "classifier", "choice", "next_sentence"), f"architecture.pooler is {wanted.pooler}")
    return dataclasses.replace(checkpoint, params=unflatten(tensors), fates=fates, task=task)
