"""A folder as Transformers, sentence-transformers or ModelScope saves it."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_optional_json, write_json
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint, length_limit
from bertjax.core.model_config import Pooling
from bertjax.core.schema import flatten
from bertjax.formats import (
    exporting,
    hf_config,
    labels,
    modelscope,
    remap,
    sentence_transformers,
    shards,
    tokenizer_files,
    tokenizer_writer,
)
from bertjax.formats import hf_names as hf
from bertjax.formats.containers import hdf5, msgpack, safetensors, torch
from bertjax.formats.containers.stored import Source
from bertjax.formats.importing import Request, Weights


class Backend(NamedTuple):
    format: str
    read: Callable[[Path], Source]
    style: hf.Style


def _read_keras(path: Path) -> Source:
    return {hf.keras_name(name): tensor for name, tensor in hdf5.open_file(path).tensors.items()}


SAFETENSORS, TORCH = "model.safetensors", "pytorch_model.bin"
# In the order that Transformers prefers them.
BACKENDS = {
    SAFETENSORS: Backend("hf", safetensors.read, hf.TORCH),
    TORCH: Backend("torch", torch.read, hf.TORCH),
    "flax_model.msgpack": Backend("flax", msgpack.read, hf.FLAX),
    "tf_model.h5": Backend("tf2", _read_keras, hf.KERAS),
}
_BY_SUFFIX = {Path(name).suffix: backend for name, backend in BACKENDS.items()} | {".hdf5": BACKENDS["tf_model.h5"]}


def find(folder: Path) -> Path | None:
    """The file of weights, or the index of their shards."""
    return shards.find(sentence_transformers.encoder_folder(folder), BACKENDS)


def read(path: Path, request: Request, folder: Path | None = None) -> Checkpoint:
    """`folder` is the model's outermost one: old sentence-transformers releases keep the encoder a level down."""
    backend, modules = _backend(path), sentence_transformers.read(folder or path.parent)
    values = read_optional_json(path.with_name("config.json")) or read_optional_json(path.with_name("bert_config.json"))
    hf_config.find_family(values)  # another architecture is refused before its weights are read
    source = shards.read(path, backend.read)
    family = hf_config.find_family(values, source)
    stated = hf_config.read(family, values)
    dialect = hf.Dialect(
        family,
        backend.style,
        hf.find_prefix(source),
        unused_positions=hf_config.unused_positions(family, values),
        has_task_types=family == hf_config.ERNIE and bool(values.get("use_task_id")),
    )
    dialect = dataclasses.replace(dialect, head=_classifier_kind(path, source, dialect, values))
    faq = modelscope.FaqModel.find(path.parent)
    table = [*dialect.table(), *(faq.table(dialect.outer) if faq else ())]
    weights = Weights.read(path, source, table, stated.get("num_layers"), dialect.closed_scopes)
    if faq:
        faq.fold(weights, dialect.outer)
    if dialect.has_task_types:
        weights.fold_task_type(0)
    if modules.dense:
        _add_projection(weights, modules.dense, modules.dense_has_bias)
    tokenizer = request.find_tokenizer(path.parent)
    if tokenizer and modules.lowercase and request.tokenizer.lowercase is None:
        tokenizer_files.lowercase_first(tokenizer)
    checkpoint = weights.checkpoint(backend.format, stated, values, request, tokenizer)
    checkpoint = dataclasses.replace(checkpoint, pooling=modules.pooling, max_length=modules.max_length)
    return faq.describe(checkpoint) if faq else checkpoint


def write(checkpoint: Checkpoint, folder: Path, name: str = SAFETENSORS) -> None:
    heads = exporting.head_names(checkpoint)
    family = hf_config.family_for(checkpoint, heads)
    if family != hf_config.DISTILBERT:
        exporting.require(checkpoint, pooler_activation=("tanh",))
        checkpoint = exporting.with_token_types(checkpoint)
    config, tensors = checkpoint.config, flatten(checkpoint.params)
    values = hf_config.write(family, checkpoint, heads) | labels.write_task(tensors, checkpoint.task)
    projection = {key: tensors.pop(key) for key in list(tensors) if key.startswith("heads/projection/")}
    encoder = "" if heads <= {"pooler", "projection"} else f"{family.scope}."
    dialect = hf.Dialect(family, hf.TORCH, encoder, labels.task_head(heads), hf_config.unused_positions(family, values))
    _save(folder / name, remap.write(tensors, dialect.table(), config.num_layers))
    write_json(folder / "config.json", values)
    tokenizer_writer.write(checkpoint, folder, takes_types=family != hf_config.DISTILBERT)
    if projection or checkpoint.pooling != Pooling():
        limit, kernel = length_limit(config, checkpoint.max_length, None), projection.get("heads/projection/kernel")
        dense = sentence_transformers.write(folder, checkpoint.pooling, config.hidden_size, limit, kernel)
        if projection:
            _save(dense / name, remap.write(projection, sentence_transformers.DENSE, 0))
    if hf_config.has_two_activations(family, config, heads):
        notice(
            f"Transformers will use {config.activation} in the masked-LM head too, where the model has "
            f"{config.masked_lm_activation}, so those logits will differ slightly there"
        )


def _backend(path: Path) -> Backend:
    return _BY_SUFFIX.get(Path(path.name.removesuffix(shards.INDEX)).suffix, BACKENDS[TORCH])


def _save(path: Path, tensors: remap.Tensors) -> None:
    if path.name == TORCH:
        torch.write(path, tensors)
    else:
        safetensors.write(path, tensors, {"format": "pt"})  # older Transformers refuse a file without it


def _classifier_kind(path: Path, source: Source, dialect: hf.Dialect, values: Mapping[str, Any]) -> str | None:
    own = [name.removeprefix(dialect.outer) for name in source]
    if not any(name.startswith("classifier.") for name in own):
        return None
    if "classifier.out_proj.bias" in own:
        return "classifier"
    if head := labels.head_of_class(values.get("architectures")):
        return head
    has_pooler = any("pooler." in name or name.startswith("pre_classifier.") for name in own)
    return labels.guess_head(path, "classifier" if has_pooler else "tagger")


def _add_projection(weights: Weights, folder: Path, has_bias: bool) -> None:
    if (path := shards.find(folder, (SAFETENSORS, TORCH))) is None:
        raise BertjaxError(f"{folder} has none of {some((SAFETENSORS, TORCH))}")
    tensors, fates, unknown = remap.read(_backend(path).read(path), sentence_transformers.DENSE, 0)
    if unknown or len(tensors) != 1 + has_bias or "heads/projection/kernel" not in tensors:
        raise BertjaxError(f"{path} is not the dense layer that its config describes")
    zeros = np.zeros(tensors["heads/projection/kernel"].shape[1], np.float32)
    weights.tensors |= {"heads/projection/bias": zeros} | tensors
    weights.fates |= {f"{folder.name}/{name}": fate for name, fate in fates.items()}
