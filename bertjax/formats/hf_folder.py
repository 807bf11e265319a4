"""A folder as Transformers or sentence-transformers saves it."""

from pathlib import Path

from bertjax.core.checkpoint import Checkpoint
from bertjax.core.errors import BertjaxError, some
from bertjax.core.files import read_json
from bertjax.core.notices import notice
from bertjax.core.schema import unflatten
from bertjax.formats import remap
from bertjax.formats.containers import safetensors
from bertjax.formats.dialects import hf, sentence_transformers
from bertjax.formats.tokenizer_files import find_tokenizer

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def read(folder: Path, lowercase: bool | None = None) -> Checkpoint:
    values, source = read_json(folder / "config.json"), _read_tensors(folder)
    try:
        config = hf.read_config(values)
        encoder, heads = hf.find_prefixes(source)
        table = hf.table(encoder, heads, classifier=hf.classifies_sequences(values))
        tensors, unknown = remap.read(source, table, min(config.num_layers, len(source)))
        if in_encoder := [name for name in unknown if name.startswith((f"{encoder}encoder.", f"{encoder}embeddings."))]:
            raise BertjaxError(f"config.json has no place for the encoder tensors {some(in_encoder)}")
        task = None
        if "heads/classifier/bias" in tensors:
            labels = hf.read_labels(values, tensors["heads/classifier/bias"].size)
            task = {"name": "classify", "labels": labels} if labels else None
        elif "heads/masked_lm/bias" in tensors:
            task = {"name": "pretrain"}
    except BertjaxError as error:
        raise BertjaxError(f"{folder}: {error}") from None
    if unknown:
        notice(f"{folder}: left out {some(unknown)}, which belong to no head that bertjax knows")
    return Checkpoint(
        config,
        unflatten(tensors),
        find_tokenizer(folder, lowercase),
        task,
        sentence_transformers.read_pooling(folder),
        sentence_transformers.read_max_length(folder),
    )


def _read_tensors(folder: Path) -> remap.Tensors:
    if (folder / _SINGLE).exists():
        if (folder / _INDEX).exists():
            notice(f"{folder} has both {_SINGLE} and shards; reading {_SINGLE}, as Transformers does")
        return safetensors.read(folder / _SINGLE)
    if not (folder / _INDEX).exists():
        raise BertjaxError(f"{folder} has no {_SINGLE}; for fresh weights, name its config.json as the model")
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise BertjaxError(f"{folder / _INDEX} has no weight_map")
    shards = sorted({Path(str(name)).name for name in weight_map.values()})
    if absent := [shard for shard in shards if not (folder / shard).exists()]:
        raise BertjaxError(f"{folder} lacks the shards {some(absent)}; download them again")
    return {name: tensor for shard in shards for name, tensor in safetensors.read(folder / shard).items()}
