"""The pooling and length limit that a sentence-transformers folder adds to a Hugging Face one."""

from pathlib import Path

from bertjax.core import settings
from bertjax.core.errors import BertjaxError
from bertjax.core.files import read_json
from bertjax.core.model_config import Pooling

_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max"}


def read_pooling(folder: Path) -> Pooling:
    listing = folder / "modules.json"
    if not listing.exists():
        return Pooling()
    values: dict[str, object] = {}
    for module in read_json(listing, list):
        kind = str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else module
        if kind == "Pooling":
            values["mode"] = _read_mode(folder / str(module.get("path")) / "config.json")
        elif kind == "Normalize":
            values["normalize"] = True
        elif kind != "Transformer":
            raise BertjaxError(f"{listing}: the sentence-transformers module {kind!r} is not supported")
    return settings.build(Pooling, values)


def read_max_length(folder: Path) -> int | None:
    """Older folders keep the limit in a file of their own, and newer ones with the tokenizer."""
    if (folder / "modules.json").exists():
        for name, key in ("sentence_bert_config.json", "max_seq_length"), ("tokenizer_config.json", "model_max_length"):
            if (folder / name).exists() and isinstance(limit := read_json(folder / name).get(key), int):
                return limit
    return None


def _read_mode(path: Path) -> object:
    values = read_json(path)
    modes = [_MODES.get(key, key) for key, is_on in values.items() if key.startswith("pooling_mode_") and is_on]
    modes = modes or [values.get("pooling_mode")]
    if len(modes) != 1 or modes[0] not in _MODES.values():
        raise BertjaxError(f"{path}: pooling by {modes} is not supported; use one of cls, mean and max")
    return modes[0]
