"""The steps that reading any foreign format ends with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base import settings
from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint, Fate
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import ArchitectureOverrides, TokenizerConfig
from bertjax.core.schema import unflatten
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats import hub, labels, remap, tokenizer_files
from bertjax.formats.containers.stored import Source

_WORDS, _POSITIONS, _TYPES, TASK_TYPES = (
    f"encoder/embeddings/{name}" for name in ("words", "positions", "types", "tasks")
)


@dataclass(frozen=True)
class Request:
    """What the user has said about the model, which wins over its files and over any guess."""

    architecture: ArchitectureOverrides = ArchitectureOverrides()
    tokenizer: TokenizerConfig = TokenizerConfig()

    def find_tokenizer(
        self, folder: Path | None, lowercase: bool | None = None, *, has_default: bool = True
    ) -> Tokenizer | None:
        """`lowercase` is what the model's own files say. A framework that lower-cases unless told `has_default`."""
        given = self.tokenizer
        path = folder if given.source is None else hub.locate_tokenizer(given.source)
        file = path if path is None or path.is_file() else tokenizer_files.find_file(path)
        if file is None and given.source is not None:
            raise BertjaxError(f"{given.source} has none of {some(tokenizer_files.MAIN_FILES)}")
        if file is None:
            return None
        lowercase = lowercase if given.lowercase is None else given.lowercase
        return tokenizer_files.adjust(tokenizer_files.read_tokenizer(file, lowercase, has_default=has_default), given)

    def announce_gelu(self, subject: object, reason: str) -> None:
        if self.architecture.activation is None:
            notice(f"{subject}: {reason}; using gelu_tanh (architecture.activation=gelu_erf gives the other)")


@dataclass
class Weights:
    """A source's tensors under our names, and the account of them."""

    tensors: remap.Tensors
    fates: dict[str, Fate]

    @classmethod
    def read(cls, path: Path, source: Source, table: remap.Table, layers: Any, encoder: tuple[str, ...]) -> "Weights":
        """A tensor that the table lacks is an error if its name starts as one of `encoder`: outputs would be wrong."""
        tensors, fates, unknown = remap.read(source, table, layers if type(layers) is int and layers > 0 else None)
        if in_encoder := [name for name in unknown if name.startswith(encoder)]:
            raise BertjaxError(f"its config has no place for the encoder tensors {some(in_encoder)}")
        if unknown:
            notice(f"{path}: left out {some(unknown)}, which belong to no head that bertjax knows")
        return cls(
            tensors, fates | {name: Fate(source[name].shape, note="in no head that bertjax knows") for name in unknown}
        )

    def annotate(self, ours: str, note: str, used_as: str | None = None) -> None:
        for name, fate in self.fates.items():
            if ours in fate.used_as:
                self.fates[name] = Fate(fate.shape, (used_as or ours,), note)

    def fold_task_type(self, task: Any) -> None:
        """ERNIE adds one fixed row to every token. Added to each position instead, it needs no table of its own."""
        table = self.tensors.pop(TASK_TYPES)
        if type(task) is not int or not 0 <= task < len(table) or table.shape[1] != self.tensors[_POSITIONS].shape[1]:
            raise BertjaxError(f"task_id is {task!r}, and the task-type table has the shape {table.shape}")
        self.tensors[_POSITIONS] = self.tensors[_POSITIONS] + table[task]
        self.annotate(TASK_TYPES, f"row {task} is added to every position", _POSITIONS)

    def checkpoint(
        self,
        format: str,
        stated: Mapping[str, Any],
        values: Mapping[str, Any],
        request: Request,
        tokenizer: Tokenizer | None,
    ) -> Checkpoint:
        """`stated` has the fields of `ModelConfig` that the source's config gives, and `values` is that config."""
        if request.architecture.num_heads:
            stated = {**stated, "num_heads": request.architecture.num_heads}
        config = settings.build(ModelConfig, self._sizes() | {**stated, "num_heads": head_count(stated)})
        task = labels.read_task(self.tensors, values)
        return Checkpoint(config, unflatten(self.tensors), tokenizer, task, format=format, fates=self.fates)

    def _sizes(self) -> dict[str, int]:
        tensors = self.tensors
        return {
            "vocab_size": tensors[_WORDS].shape[0],
            "hidden_size": tensors[_WORDS].shape[1],
            "num_layers": sum(name.endswith("/mlp/input/kernel") for name in tensors),
            "intermediate_size": tensors["encoder/layer_0/mlp/input/kernel"].shape[1],
            "max_positions": len(tensors[_POSITIONS]),
            "type_vocab_size": len(tensors.get(_TYPES, np.zeros(0))),
        }


def head_count(stated: Mapping[str, Any]) -> int:
    if (count := settings.build(ArchitectureOverrides, {"num_heads": stated.get("num_heads")}).num_heads) is None:
        raise BertjaxError(
            "no config gives the number of attention heads, and shapes cannot; set architecture.num_heads"
        )
    return count
