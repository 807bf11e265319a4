"""From what the user called a model to a path on this machine."""

import re
from collections.abc import Sequence
from pathlib import Path

from bertjax.core.errors import BertjaxError, some
from bertjax.core.model_config import PRESETS

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "added_tokens.json")
MODEL_FILES = (
    *TOKENIZER_FILES,
    *("config.json", "model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
    *("modules.json", "sentence_bert_config.json", "*_Pooling/config.json"),
    *("bertjax.json", "encoder.safetensors", "heads.safetensors"),
)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str, files: Sequence[str] = MODEL_FILES) -> Path:
    """A local path as it is, or a Hub model's folder in the cache, after downloading those of `files` that it has."""
    path = Path(source).expanduser()
    if source and path.exists():
        return path
    if not _HUB_NAME.fullmatch(source) or path.suffix in (".json", ".txt", ".safetensors"):
        raise BertjaxError(f"{source or repr(source)} does not exist")

    import huggingface_hub  # slow to import, and local models never need it

    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(files)))
    except Exception as error:  # its HTTP client, and so its exceptions, differ between versions
        reason = str(error).strip().partition("\n")[0]
        presets = "" if "/" in source else f" or a preset ({some(PRESETS, len(PRESETS))})"
        raise BertjaxError(f"{source!r} is not a local path{presets}, and the Hub did not give it: {reason}") from None
