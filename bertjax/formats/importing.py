"""What a foreign format is, and the steps that reading any of them shares."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.architectures import remap
from bertjax.architectures.remap import POSITIONS, TYPES, WORDS, StoredTensors, Table, Weights
from bertjax.base import settings
from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice
from bertjax.core import unrun
from bertjax.core.checkpoint import Checkpoint, TensorStatus
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import ArchitectureOverrides, TokenizerConfig
from bertjax.core.schema import unflatten
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats import hub, labels, tokenizer_files

# The families' pretraining heads. Another family's, or one that the model's class has no use for, feeds no answer.
_PRETRAINING_HEADS = (
    *("*cls.predictions.*", "*cls.seq_relationship.*", "*lm_head.*", "*mask_predictions.*"),
    *("*discriminator_predictions.*", "*generator_predictions.*", "*sop_classifier.*"),
)
_POOLER = "*pooler.dense.*"


@dataclass(frozen=True)
class Overrides:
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

    def num_heads(self, stated: Mapping[str, Any]) -> int:
        count = self.architecture.num_heads or stated.get("num_heads")
        if count is None:
            raise BertjaxError(
                "no config gives the number of attention heads, and shapes cannot; set architecture.num_heads"
            )
        return settings.build(ArchitectureOverrides, {"num_heads": count}).num_heads

    def announce_gelu(self, subject: object, reason: str) -> None:
        if self.architecture.activation is None:
            notice(f"{subject}: {reason}; using gelu_tanh (architecture.activation=gelu_erf gives the other)")


class Format(NamedTuple):
    read: Callable[[Path, Overrides], Checkpoint | None]
    """Takes a folder or a file, and gives None if that is not in this format"""
    writers: Mapping[str, Callable[[Checkpoint, Path], None]] = {}
    """By the name that `convert` takes"""
    files: Sequence[str] = ()
    """Patterns for a model's files. Left beside a newer model, they could be read in its place."""
    suffixes: Sequence[str] = ()
    """The endings of files that hold a whole model"""
    pointer: str | None = None
    """A file that names the latest checkpoint, and so stands for its folder"""


def find_prefix(names: Collection[str], anchor: str) -> str:
    """What stands before the names of the encoder's tensors: the model's own scope, and any wrappers around it."""
    prefixes = sorted({name.partition(anchor)[0] for name in names if anchor in name})
    if not prefixes:
        raise BertjaxError(f"this is not a BERT: no tensor has {anchor!r} in its name; found {some(names) or 'none'}")
    if len(prefixes) > 1:
        raise BertjaxError(f"it holds several encoders, under {some(prefixes)}; save one by itself")
    return prefixes[0]


def read_weights(path: Path, source: StoredTensors, table: Table, layers: Any, closed: tuple[str, ...]) -> Weights:
    """A tensor that the table lacks is an error if its name starts as one of `closed`: outputs would be wrong."""
    weights = remap.read(source, table, layers if type(layers) is int and layers > 0 else None)
    unknown = [name for name in source if name not in weights.statuses]
    if in_encoder := [name for name in unknown if name.startswith(closed)]:
        raise BertjaxError(f"its config has no place for the encoder tensors {some(in_encoder)}")
    spare = _spare_modules(weights)
    lacking = []
    for name in unknown:
        note = next((note for pattern, note in spare.items() if fnmatchcase(name, pattern)), None)
        weights.statuses[name] = TensorStatus(source[name].shape, note=note or "in a part that bertjax does not run")
        if note is None:
            lacking.append(name)
    if lacking:
        unrun.report(f"the tensors {some(lacking)} in {path}")
    return weights


def _spare_modules(weights: Weights) -> dict[str, str]:
    """Patterns for the modules that no answer depends on, each with the reason. One that is read in part is not."""
    spare = dict.fromkeys(_PRETRAINING_HEADS, "in a pretraining head that the model does not use")
    if not any(name.startswith(("heads/classifier/", "heads/choice/")) for name in weights.tensors):
        spare[_POOLER] = "in a pooler that no head reads"
    used = [name for name, status in weights.statuses.items() if any(x.startswith("heads/") for x in status.used_as)]
    return {pattern: note for pattern, note in spare.items() if not any(fnmatchcase(name, pattern) for name in used)}


def assemble(
    format: str,
    weights: Weights,
    stated: Mapping[str, Any],
    values: Mapping[str, Any],
    overrides: Overrides,
    tokenizer: Tokenizer | None,
) -> Checkpoint:
    """`values` is the source's config, and `stated` the fields of `ModelConfig` in it. Shapes give the other sizes."""
    tensors = weights.tensors
    hidden, inner = tensors["encoder/layer_0/mlp/input/kernel"].shape
    sizes = {
        "vocab_size": tensors[WORDS].shape[0],
        "hidden_size": hidden,
        "num_layers": sum(name.endswith("/mlp/input/kernel") for name in tensors),
        "intermediate_size": inner,
        "max_positions": len(tensors[POSITIONS]) if POSITIONS in tensors else ModelConfig.max_positions,
        "type_vocab_size": len(tensors.get(TYPES, ())),
    }
    config = settings.build(ModelConfig, sizes | {**stated, "num_heads": overrides.num_heads(stated)})
    task = labels.read_task(tensors, values)
    return Checkpoint(config, unflatten(tensors), tokenizer, task, format=format, statuses=weights.statuses)
