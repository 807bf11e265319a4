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
        """Return the tokenizer that the user named, or else the folder's, if it has one.

        `lowercase` is what the model's own files say. `has_default` says that its framework lower-cases unless told.
        """
        given = self.tokenizer
        path = folder
        if given.source is not None:
            path = hub.locate_tokenizer(given.source)
        if path is not None and not path.is_file():
            path = tokenizer_files.find_file(path)
        if path is None and given.source is not None:
            raise BertjaxError(f"{given.source} has none of {some(tokenizer_files.MAIN_FILES)}")
        if path is None:
            return None
        if given.lowercase is not None:
            lowercase = given.lowercase
        tokenizer = tokenizer_files.read_tokenizer(path, lowercase, has_default=has_default)
        return tokenizer_files.adjust(tokenizer, given)

    def num_heads(self, stated: Mapping[str, Any]) -> int:
        """Return the number of attention heads, from the user or else from the model's config."""
        count = self.architecture.num_heads or stated.get("num_heads")
        if count is None:
            raise BertjaxError(
                "no config gives the number of attention heads, and shapes cannot; set architecture.num_heads"
            )
        return settings.build(ArchitectureOverrides, {"num_heads": count}).num_heads

    def announce_gelu(self, subject: object, reason: str) -> None:
        """Say that the tanh GELU was assumed, unless the user chose the activation."""
        if self.architecture.activation is None:
            notice(f"{subject}: {reason}; using gelu_tanh (architecture.activation=gelu_erf gives the other)")


class Format(NamedTuple):
    """How to detect, read and write another framework's checkpoints."""

    read: Callable[[Path, Overrides], Checkpoint | None]
    """Takes a folder or a file, and gives None if that is not in this format."""
    writers: Mapping[str, Callable[[Checkpoint, Path], None]] = {}
    """Maps each name that `convert` takes to its writer."""
    files: Sequence[str] = ()
    """Lists patterns for a model's files. Left beside a newer model, they could be read in its place."""
    suffixes: Sequence[str] = ()
    """Lists the endings of files that hold a whole model."""
    pointer: str | None = None
    """Names the file that points to the latest checkpoint, and so stands for its folder."""


def find_prefix(names: Collection[str], anchor: str) -> str:
    """Return what stands before the names of the encoder's tensors: the model's scope, and any wrappers around it."""
    prefixes = sorted({name.partition(anchor)[0] for name in names if anchor in name})
    if not prefixes:
        raise BertjaxError(f"this is not a BERT: no tensor has {anchor!r} in its name; found {some(names) or 'none'}")
    if len(prefixes) > 1:
        raise BertjaxError(f"it holds several encoders, under {some(prefixes)}; save one by itself")
    return prefixes[0]


def read_weights(path: Path, source: StoredTensors, table: Table, layers: Any, closed: tuple[str, ...]) -> Weights:
    """Map the tensors to ours, and account for each that the table lacks.

    Such a tensor is an error if its name starts with one of `closed`, since the outputs would be wrong without it.
    """
    if type(layers) is not int or layers <= 0:
        layers = None
    weights = remap.read(source, table, layers)
    unknown = [name for name in source if name not in weights.statuses]
    in_encoder = [name for name in unknown if name.startswith(closed)]
    if in_encoder:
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
    """Return patterns for the modules that no answer depends on, each with the reason. None is read even in part."""
    spare = dict.fromkeys(_PRETRAINING_HEADS, "in a pretraining head that the model does not use")
    if not any(name.startswith(("heads/classifier/", "heads/choice/")) for name in weights.tensors):
        spare[_POOLER] = "in a pooler that no head reads"
    for name, status in weights.statuses.items():
        if any(ours.startswith("heads/") for ours in status.used_as):
            spare = {pattern: note for pattern, note in spare.items() if not fnmatchcase(name, pattern)}
    return spare


def assemble(
    format: str,
    weights: Weights,
    stated: Mapping[str, Any],
    values: Mapping[str, Any],
    overrides: Overrides,
    tokenizer: Tokenizer | None,
) -> Checkpoint:
    """Build the checkpoint from what a format has read.

    `values` is the source's config, and `stated` the fields of `ModelConfig` in it. Shapes give the other sizes.
    """
    tensors = weights.tensors
    hidden_size, intermediate_size = tensors["encoder/layer_0/mlp/input/kernel"].shape
    positions = len(tensors[POSITIONS]) if POSITIONS in tensors else ModelConfig.max_positions
    sizes = {
        "vocab_size": tensors[WORDS].shape[0],
        "hidden_size": hidden_size,
        "num_layers": sum(name.endswith("/mlp/input/kernel") for name in tensors),
        "intermediate_size": intermediate_size,
        "max_positions": positions,
        "type_vocab_size": len(tensors.get(TYPES, ())),
    }
    config = settings.build(ModelConfig, sizes | {**stated, "num_heads": overrides.num_heads(stated)})
    task = labels.read_task(tensors, values)
    return Checkpoint(config, unflatten(tensors), tokenizer, task, format=format, statuses=weights.statuses)
