"""Open a model by whatever names it: a preset, a config file, a folder or a Hub name."""

import dataclasses
from pathlib import Path

from bertjax.core.checkpoint import Checkpoint
from bertjax.core.errors import BertjaxError
from bertjax.core.files import read_json
from bertjax.core.model_config import PRESETS
from bertjax.core.run_config import ArchitectureOverrides, TokenizerConfig
from bertjax.core.schema import validate
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats import hf_folder, hub, native
from bertjax.formats.dialects import hf
from bertjax.formats.tokenizer_files import find_tokenizer, read_tokenizer


def read_checkpoint(
    source: str,
    architecture: ArchitectureOverrides = ArchitectureOverrides(),
    tokenizer: TokenizerConfig = TokenizerConfig(),
) -> Checkpoint:
    """The validated model. A preset or a bare config file has no parameters yet."""
    checkpoint = _read(source, tokenizer.lowercase)
    config = checkpoint.config
    if tokenizer.source is not None:
        given = _open_tokenizer(tokenizer.source, tokenizer.lowercase)
        checkpoint = dataclasses.replace(checkpoint, tokenizer=given)
        if not checkpoint.params:
            config = dataclasses.replace(config, vocab_size=given.vocab_size)
    config = architecture.apply(config)
    if checkpoint.params:
        validate(checkpoint.params, config, source)
    if checkpoint.tokenizer and checkpoint.tokenizer.vocab_size > config.vocab_size:
        raise BertjaxError(
            f"{source}: the tokenizer has {checkpoint.tokenizer.vocab_size} tokens, "
            f"but the model embeds only {config.vocab_size}"
        )
    return dataclasses.replace(checkpoint, config=config)


def _read(source: str, lowercase: bool | None) -> Checkpoint:
    if source in PRESETS:
        if any(Path(source, name).exists() for name in (native.MANIFEST, "config.json")):
            raise BertjaxError(f"{source!r} is both a preset and a model folder; write ./{source} for the folder")
        return Checkpoint(PRESETS[source], {})
    path = hub.locate(source)
    if path.is_file():
        if path.name in (native.MANIFEST, "model.safetensors", "model.safetensors.index.json"):
            path = path.parent
        elif path.suffix == ".json":
            return _read_bare_config(path, lowercase)
        else:
            raise BertjaxError(f"{path} is not a model that bertjax reads; give a folder with model.safetensors")
    if (path / native.MANIFEST).exists():
        return native.read(path, lowercase)
    if (path / "config.json").exists():
        return hf_folder.read(path, lowercase)
    hint = f"; did you mean {path / 'model'}?" if (path / "model" / native.MANIFEST).exists() else ""
    raise BertjaxError(f"{source} is not a model: it has neither {native.MANIFEST} nor config.json{hint}")


def _read_bare_config(path: Path, lowercase: bool | None) -> Checkpoint:
    values = read_json(path)
    try:
        config = hf.read_config(values)
    except BertjaxError as error:
        raise BertjaxError(f"{path}: {error}") from None
    return Checkpoint(config, {}, find_tokenizer(path.parent, lowercase))


def _open_tokenizer(source: str, lowercase: bool | None) -> Tokenizer:
    path = hub.locate(source, hub.TOKENIZER_FILES)
    found = read_tokenizer(path, lowercase) if path.is_file() else find_tokenizer(path, lowercase)
    if found is None:
        raise BertjaxError(f"{source} has neither tokenizer.json nor vocab.txt")
    return found
