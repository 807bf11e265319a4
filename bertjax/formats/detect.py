"""Open a model by whatever names it: a preset, a config file, a file of weights, a folder or a Hub name."""

import dataclasses
from pathlib import Path

from bertjax.base import settings
from bertjax.base.errors import BertjaxError, about, some
from bertjax.base.files import file_errors, read_json
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import PRESETS, ModelConfig
from bertjax.core.run_config import ArchitectureOverrides, TokenizerConfig
from bertjax.core.schema import validate
from bertjax.formats import (
    google,
    hf,
    hf_config,
    hub,
    keras_bert,
    megatron,
    native,
    paddle,
    shards,
    tokenizer_files,
    trimming,
)
from bertjax.formats.importing import Request

_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_SUFFIXES = (".safetensors", *_TORCH_SUFFIXES, ".msgpack", *keras_bert.SUFFIXES, ".pdparams")


def read_checkpoint(
    source: str,
    architecture: ArchitectureOverrides = ArchitectureOverrides(),
    tokenizer: TokenizerConfig = TokenizerConfig(),
) -> Checkpoint:
    """The validated model. A preset or a bare config file has no parameters yet."""
    checkpoint = trimming.trim(_read(source, Request(architecture, tokenizer)), architecture)
    config = checkpoint.config
    if checkpoint.tokenizer and tokenizer.source is not None and not checkpoint.params:
        config = dataclasses.replace(config, vocab_size=checkpoint.tokenizer.vocab_size)
    config = architecture.apply(config)
    if checkpoint.params:
        validate(checkpoint.params, config, source, checkpoint.task)
    if checkpoint.tokenizer and checkpoint.tokenizer.vocab_size > config.vocab_size:
        raise BertjaxError(
            f"{source}: the tokenizer has {checkpoint.tokenizer.vocab_size} tokens, "
            f"but the model embeds only {config.vocab_size}"
        )
    return dataclasses.replace(checkpoint, config=config)


def _read(source: str, request: Request) -> Checkpoint:
    if source in PRESETS:
        if any(Path(source, name).exists() for name in (native.MANIFEST, "config.json", google.CONFIG)):
            raise BertjaxError(f"{source!r} is both a preset and a model folder; write ./{source} for the folder")
        return Checkpoint(PRESETS[source], {}, request.find_tokenizer(None))
    path = hub.locate(source)
    folder = path if path.is_dir() else path.parent
    with about(folder), file_errors("read", path):
        if (folder / native.MANIFEST).exists() and (path.is_dir() or path.name in native.FILES):
            checkpoint = native.read(folder, request.tokenizer)
            if request.tokenizer.source is None:
                return checkpoint
            return dataclasses.replace(checkpoint, tokenizer=request.find_tokenizer(None))
        checkpoint = _read_folder(path, request) if path.is_dir() else _read_file(path, request)
        limit = checkpoint.max_length or tokenizer_files.read_max_length(folder)
        return dataclasses.replace(
            checkpoint, max_length=limit if limit and limit < checkpoint.config.max_positions else None
        )


def _read_folder(folder: Path, request: Request) -> Checkpoint:
    if path := hf.find(folder):
        return hf.read(path, request, folder)
    for layout in paddle, megatron, google:
        if path := layout.find(folder):
            return layout.read(path, request)
    weights = sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES and path.name != "training_args.bin")
    if any("-of-0" in path.name for path in weights):
        raise BertjaxError(f"{folder} has shards, but not the *{shards.INDEX} that lists them; download it too")
    if len(weights) == 1:
        return _read_file(weights[0], request)
    if weights:
        raise BertjaxError(f"{folder} has several files of weights, {some(path.name for path in weights)}; name one")
    if (folder / "model" / native.MANIFEST).exists():
        raise BertjaxError(f"{folder} is not a model; did you mean {folder / 'model'}?")
    if (folder / "config.json").exists():
        hf_config.find_family(read_json(folder / "config.json"))
        raise BertjaxError(f"{folder} has no {hf.SAFETENSORS} or other weights; for fresh ones, name its config.json")
    raise BertjaxError(f"{folder} is not a model: it has no {native.MANIFEST}, and no weights that bertjax knows")


def _read_file(path: Path, request: Request) -> Checkpoint:
    suffix = Path(path.name.removesuffix(shards.INDEX)).suffix
    is_whole = not path.name.endswith(shards.INDEX)
    if path.name in (megatron.TRACKER, google.STATE):
        return _read_folder(path.parent, request)
    if google.is_part(path):
        return google.read(path, request)
    if suffix == ".json":
        return _read_bare_config(path, request)
    if suffix == ".pdparams":
        return paddle.read(path, request)
    if suffix == ".zip":
        return megatron.read_zip(path, request)
    if is_whole and suffix in keras_bert.SUFFIXES and keras_bert.is_keras_bert(path):
        return keras_bert.read(path, request)
    if is_whole and suffix in _TORCH_SUFFIXES and megatron.is_megatron(path):
        return megatron.read(path, request)
    if suffix in _SUFFIXES:
        return hf.read(path, request)
    endings = some((*_SUFFIXES, ".index", ".zip"), limit=12)
    raise BertjaxError(f"{path} is not a model that bertjax reads; give a folder, or a file that ends in {endings}")


def _read_bare_config(path: Path, request: Request) -> Checkpoint:
    values = read_json(path)
    with about(path):
        stated = hf_config.read(hf_config.find_family(values), values)
        if "num_heads" not in stated:
            raise BertjaxError("num_attention_heads is missing, so this is not a BERT config")
        return Checkpoint(settings.build(ModelConfig, stated), {}, request.find_tokenizer(path.parent))
