"""The pooling, dense layer and length limit that a sentence-transformers folder adds to a Hugging Face one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax.architectures import remap
from bertjax.base import settings
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_json, write_json
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import Pooling
from bertjax.formats.config_files import SENTENCE_KEYS, ConfigFile

MODULES, SETTINGS = "modules.json", "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
FILES = (MODULES, SETTINGS, MODEL_SETTINGS, "[0-9]_Pooling", "[0-9]_Dense")
DENSE = remap.modules({"heads/projection": "linear"})

_ORDER = ["Transformer", "Pooling", "Dense", "Normalize"]
_OLD_ENCODERS = ("BERT", "RoBERTa", "DistilBERT", "XLMRoBERTa")
_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max"}
_ACTIVATIONS = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.linear.Identity": "none",
}


@dataclass(frozen=True)
class Modules:
    pooling: Pooling = Pooling()
    dense: Path | None = None
    dense_has_bias: bool = True
    max_length: int | None = None
    lowercase: bool = False


def encoder_folder(folder: Path) -> Path:
    return _read_listing(folder).get("Transformer", folder) if (folder / MODULES).exists() else folder


def read(folder: Path) -> Modules:
    if not (folder / MODULES).exists():
        return Modules()
    paths = _read_listing(folder)
    encoder = paths.get("Transformer", folder)
    pooling: dict[str, object] = {"normalize": "Normalize" in paths}
    if "Pooling" in paths:
        pooling["mode"] = _read_mode(paths["Pooling"] / "config.json")
    dense, normalize = (ConfigFile(*([paths[kind] / "config.json"] if kind in paths else [])) for kind in _ORDER[2:])
    if "Dense" in paths and not dense:
        raise BertjaxError(f"{paths['Dense']} has no config.json")
    if dense:
        activation = str(dense.get("activation_function", next(iter(_ACTIVATIONS))))
        if activation not in _ACTIVATIONS or dense.get("use_residual"):
            raise BertjaxError(f"{paths['Dense']}: a dense layer with a residual or with {activation} is not supported")
        pooling["activation"] = _ACTIVATIONS[activation]
    model, own = ConfigFile(folder / MODEL_SETTINGS), ConfigFile(*sorted(encoder.glob("sentence_*_config.json")))
    pooling["truncate_dim"] = model.get("truncate_dim")
    limit = own.get("max_seq_length")
    modules = Modules(
        settings.build(Pooling, pooling),
        paths.get("Dense"),
        bool(dense.get("bias", True)),
        limit if type(limit) is int and limit > 0 else None,
        own.get("do_lower_case") is True,
    )
    for file in dense, normalize, model, own:
        file.report_unread(SENTENCE_KEYS)
    return modules


def is_embedder(checkpoint: Checkpoint) -> bool:
    return checkpoint.heads <= {"pooler", "projection"}


def write(checkpoint: Checkpoint, folder: Path) -> Path:
    """Everything but the dense layer's weights, which belong in the folder that is returned."""
    pooling, width = checkpoint.pooling, checkpoint.config.hidden_size
    modes = {key: mode == pooling.mode for key, mode in _MODES.items()}
    configs: dict[str, Any] = {"Transformer": None, "Pooling": {"word_embedding_dimension": width, **modes}}
    if (kernel := checkpoint.tensors.get("heads/projection/kernel")) is not None:
        activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == pooling.activation)
        configs["Dense"] = {
            "in_features": width,
            "out_features": kernel.shape[1],
            "bias": True,
            "activation_function": activation,
        }
    if pooling.normalize:
        configs["Normalize"] = None
    listing = []
    for index, (kind, config) in enumerate(configs.items()):
        path = f"{index}_{kind}" if index else ""
        listing.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            write_json(folder / path / "config.json", config)
    write_json(folder / MODULES, listing)
    write_json(folder / SETTINGS, {"max_seq_length": checkpoint.limit, "do_lower_case": False})
    if pooling.truncate_dim:
        write_json(folder / MODEL_SETTINGS, {"truncate_dim": pooling.truncate_dim})
    return folder / "2_Dense"


def _read_listing(folder: Path) -> dict[str, Path]:
    kinds, paths = [], []
    for module in read_json(folder / MODULES, list):
        kind = str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else module
        kind = "Transformer" if kind in _OLD_ENCODERS else kind
        if kind not in _ORDER:
            raise BertjaxError(f"{folder / MODULES}: the sentence-transformers module {kind!r} is not supported")
        kinds.append(kind)
        paths.append(folder / Path(str(module.get("path", ""))).name)
    if kinds != [kind for kind in _ORDER if kind in kinds]:
        raise BertjaxError(f"{folder / MODULES}: each of {some(_ORDER)} may come once, in that order")
    return dict(zip(kinds, paths, strict=True))


def _read_mode(path: Path) -> object:
    values = ConfigFile(path)
    modes = [_MODES.get(key, key) for key in values if key.startswith("pooling_mode_") and values[key]]
    modes = modes or [values.get("pooling_mode")]
    if len(modes) != 1 or modes[0] not in _MODES.values():
        problem = f"pooling by {modes} is not supported" if values else "it is missing, so the pooling is not known"
        raise BertjaxError(f"{path}: {problem}; use one of cls, mean and max")
    values.report_unread(SENTENCE_KEYS)
    return modes[0]
