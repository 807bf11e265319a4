"""bertjax's own model folder. docs/formats.md has the specification."""

import dataclasses
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax.base import settings, storage
from bertjax.base.errors import BertjaxError, about
from bertjax.base.files import check_version, file_errors, read_json, read_optional_json, write_json
from bertjax.base.folders import contents, staged_folder
from bertjax.base.notices import notice
from bertjax.base.settings import Count
from bertjax.core import unrun
from bertjax.core.checkpoint import Checkpoint, TensorStatus, check_pooling
from bertjax.core.model_config import BLOCKS, ModelConfig, Pooling
from bertjax.core.privacy import without_paths
from bertjax.core.run_config import TokenizerConfig
from bertjax.core.schema import flatten, unflatten
from bertjax.core.tokenizer import Side, SpecialTokens, Tokenizer
from bertjax.formats import native_adapter
from bertjax.formats.containers import safetensors
from bertjax.formats.tokenizer_files import adjust, read_pipeline
from bertjax.formats.upgrades import upgrade

VERSION = 3
_PROVENANCE_VERSION = 2
MANIFEST = "bertjax.json"
_TOKENIZER, _PROVENANCE = "tokenizer.json", "provenance.json"
_PARTS = {"encoder": "encoder.safetensors", "heads": "heads.safetensors"}
FILES = (MANIFEST, _TOKENIZER, *_PARTS.values(), native_adapter.FILE, _PROVENANCE)
_LATER_KEYS = ("position_offset", "family", "padding_position", *BLOCKS)  # which are left out at their defaults


@dataclass(frozen=True)
class _Checksums:
    encoder: int
    heads: int


@dataclass(frozen=True)
class _Overlap:
    in_training: int
    eval_without_them: dict[str, float]


@dataclass(frozen=True)
class _Provenance:
    base_model: str | None = None
    data: dict[str, tuple[str, ...]] | None = None
    settings: dict[str, Any] | None = None
    metrics: dict[str, float] | None = None
    overlap: _Overlap | None = None


@dataclass(frozen=True)
class _Manifest:
    config: ModelConfig
    pooling: Pooling
    special_tokens: SpecialTokens
    has_tokenizer: bool
    max_length: Count | None
    crc32: _Checksums
    truncation_side: Side = "right"


def read(folder: Path, given: TokenizerConfig = TokenizerConfig()) -> Checkpoint:
    path = folder / MANIFEST
    values = read_json(path)
    version = values.pop("version", None)
    check_version(path, version, VERSION)
    task = values.pop("task", None)
    with about(path):
        adapter = native_adapter.read(folder, values.pop("adapter")) if "adapter" in values else None
        manifest = settings.build(_Manifest, settings.dotted(values))
        if not isinstance(task, dict | None):
            raise BertjaxError("task must be an object")
    tensors = {}
    for part, name in _PARTS.items():
        tensors[part] = safetensors.read(folder / name)
        if _crc32(folder / name) != getattr(manifest.crc32, part):
            raise BertjaxError(f"{folder / name} is damaged: its checksum is not the one in {MANIFEST}")
    tokenizer = None
    if manifest.has_tokenizer:
        pipeline = read_pipeline(folder / _TOKENIZER)
        tokenizer = adjust(Tokenizer(pipeline, manifest.special_tokens, manifest.truncation_side), given)
    flat = flatten(tensors)
    statuses = {name: TensorStatus(tensor.shape, (name,)) for name, tensor in flat.items()}
    params = unflatten(flat)
    with about(path):
        check_pooling(params, manifest.pooling)
    checkpoint = Checkpoint(
        manifest.config, params, tokenizer, task, manifest.pooling, manifest.max_length, "native", statuses, adapter
    )
    provenance = without_paths(_read_provenance(folder / _PROVENANCE, manifest.crc32))  # earlier releases kept some
    return upgrade(dataclasses.replace(checkpoint, provenance=provenance), version)


def _read_provenance(path: Path, checksums: _Checksums) -> dict[str, Any]:
    """The model opens without it. The first release leaves it behind when it saves other weights over these."""
    try:
        values = read_optional_json(path)
        if values.pop("crc32", None) != dataclasses.asdict(checksums):
            return {}
        check_version(path, values.pop("version", None), _PROVENANCE_VERSION)
        with about(path):
            settings.build(_Provenance, values)
    except BertjaxError as error:
        notice(f"{error}; the model's card will not say how it was trained")
        return {}
    return values


def check_destination(folder: Path) -> None:
    """Only an earlier bertjax model is ever replaced."""
    with file_errors("write", folder):
        names = contents(folder)
        # An upload that was cut short leaves some of the files, and no manifest.
        if names - set(FILES if storage.is_remote(folder) else ()) and MANIFEST not in names:
            raise BertjaxError(f"{folder} holds other files and no bertjax model; choose a new or empty folder")


def write(checkpoint: Checkpoint, folder: Path) -> None:
    unrun.refuse(checkpoint.unrun)
    folder = storage.as_path(folder)
    check_destination(folder)
    with staged_folder(folder, FILES) as draft:  # whatever the user put beside the earlier model stays
        write_files(checkpoint, draft)


def write_files(checkpoint: Checkpoint, folder: Path) -> None:
    checkpoint.check_vocabulary()
    for part, name in _PARTS.items():
        safetensors.write(folder / name, flatten(checkpoint.params.get(part, {})))
    tokenizer = checkpoint.tokenizer
    if tokenizer:
        (folder / _TOKENIZER).write_text(tokenizer.backend.to_str(), encoding="utf-8")
    manifest = _Manifest(
        checkpoint.config,
        checkpoint.pooling,
        tokenizer.special if tokenizer else SpecialTokens(),
        tokenizer is not None,
        checkpoint.max_length,
        _Checksums(**{part: _crc32(folder / name) for part, name in _PARTS.items()}),
        tokenizer.truncation_side if tokenizer else "right",
    )
    manifest = settings.build(_Manifest, settings.dotted(dataclasses.asdict(manifest)))  # as it will be on reading
    values = dataclasses.asdict(manifest) | {"pooling": manifest.pooling.stored()}
    for key in _LATER_KEYS:
        if values["config"][key] == getattr(ModelConfig, key):
            del values["config"][key]
    if manifest.truncation_side == "right":
        del values["truncation_side"]
    if checkpoint.adapter:
        values["adapter"] = native_adapter.write(checkpoint.adapter, folder)
    if checkpoint.provenance:
        stamp = {"version": _PROVENANCE_VERSION, "crc32": values["crc32"]}
        write_json(folder / _PROVENANCE, stamp | dict(checkpoint.provenance))
    write_json(folder / MANIFEST, {"version": VERSION, "task": checkpoint.task, **values})


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum
