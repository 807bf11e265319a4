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
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import TokenizerConfig
from bertjax.core.schema import flatten, unflatten
from bertjax.core.tokenizer import Side, SpecialTokens, Tokenizer
from bertjax.formats import native_adapter
from bertjax.formats.containers import safetensors
from bertjax.formats.tokenizer_files import adjust, read_pipeline
from bertjax.formats.upgrades import upgrade, upgrade_provenance

VERSION = 3
_PROVENANCE_VERSION = 2
MANIFEST = "bertjax.json"
_TOKENIZER = "tokenizer.json"
_PROVENANCE = "provenance.json"
_PARTS = {"encoder": "encoder.safetensors", "heads": "heads.safetensors"}
FILES = (MANIFEST, _TOKENIZER, *_PARTS.values(), native_adapter.FILE, _PROVENANCE)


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
    """The keys of `provenance.json`, to check them by."""

    base_model: str | None = None
    data: dict[str, tuple[str, ...]] | None = None
    settings: dict[str, Any] | None = None
    metrics: dict[str, float] | None = None
    overlap: _Overlap | None = None


@dataclass(frozen=True)
class _Manifest:
    """The keys of `bertjax.json`, but for its `version`, `task` and `adapter`."""

    config: ModelConfig
    pooling: Pooling
    special_tokens: SpecialTokens
    has_tokenizer: bool
    max_length: Count | None
    crc32: _Checksums
    truncation_side: Side = "right"


def read(folder: Path, given: TokenizerConfig = TokenizerConfig()) -> Checkpoint:
    """Return the model in the folder, with the `given` changes to its tokenizer."""
    path = folder / MANIFEST
    values = read_json(path)
    version = values.pop("version", None)
    check_version(path, version, VERSION)
    task = values.pop("task", None)
    adapter = None
    with about(path):
        if "adapter" in values:
            adapter = native_adapter.read(folder, values.pop("adapter"))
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
        config=manifest.config,
        params=params,
        tokenizer=tokenizer,
        task=task,
        pooling=manifest.pooling,
        max_length=manifest.max_length,
        format="native",
        statuses=statuses,
        adapter=adapter,
        provenance=_read_provenance(folder / _PROVENANCE, manifest.crc32),
    )
    return upgrade(checkpoint, version)


def _read_provenance(path: Path, checksums: _Checksums) -> dict[str, Any]:
    """Return the provenance if it is sound and of these weights. The model opens without it.

    The first release leaves the file behind when it saves other weights over those that it describes.
    """
    try:
        values = read_optional_json(path)
        if values.pop("crc32", None) != dataclasses.asdict(checksums):
            return {}
        version = values.pop("version", None)
        check_version(path, version, _PROVENANCE_VERSION)
        with about(path):
            settings.build(_Provenance, values)
    except BertjaxError as error:
        notice(f"{error}; the model's card will not say how it was trained")
        return {}
    return upgrade_provenance(values, version)


def check_destination(folder: Path) -> None:
    """Refuse a folder that holds anything but an earlier bertjax model, which alone is ever replaced."""
    with file_errors("write", folder):
        names = contents(folder)
        if MANIFEST in names:
            return
        if storage.is_remote(folder):  # an upload that was cut short leaves some of the files, and no manifest
            names = names - set(FILES)
        if names:
            raise BertjaxError(f"{folder} holds other files and no bertjax model; choose a new or empty folder")


def write(checkpoint: Checkpoint, folder: Path) -> None:
    """Save the model in the folder, whole or not at all."""
    unrun.refuse(checkpoint.unrun)
    folder = storage.as_path(folder)
    check_destination(folder)
    with staged_folder(folder, FILES) as draft:  # whatever the user put beside the earlier model stays
        write_files(checkpoint, draft)


def write_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the model's files straight into a folder, the manifest last."""
    checkpoint.check_vocabulary()
    for part, name in _PARTS.items():
        safetensors.write(folder / name, flatten(checkpoint.params.get(part, {})))
    manifest = _Manifest(
        config=checkpoint.config,
        pooling=checkpoint.pooling,
        special_tokens=SpecialTokens(),
        has_tokenizer=False,
        max_length=checkpoint.max_length,
        crc32=_Checksums(**{part: _crc32(folder / name) for part, name in _PARTS.items()}),
    )
    tokenizer = checkpoint.tokenizer
    if tokenizer:
        (folder / _TOKENIZER).write_text(tokenizer.backend.to_str(), encoding="utf-8")
        manifest = dataclasses.replace(
            manifest, special_tokens=tokenizer.special, has_tokenizer=True, truncation_side=tokenizer.truncation_side
        )
    manifest = settings.build(_Manifest, settings.dotted(dataclasses.asdict(manifest)))  # as it will be on reading
    values = dataclasses.asdict(manifest)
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
