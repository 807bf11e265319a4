"""From what the user called a model to a path on this machine."""

import atexit
import contextlib
import functools
import re
from collections.abc import Sequence
from pathlib import Path

from bertjax.base import storage
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import file_errors
from bertjax.core.model_config import PRESETS
from bertjax.formats import tokenizer_files

_SETTINGS = (
    "*config.json",
    "configuration.json",
    "modules.json",
    "config_sentence_transformers.json",
    "bertjax.json",
    "*_Dense/*",
)
# A repository often has the same weights several times over. Only the first kind that it has is downloaded.
_WEIGHTS = (
    ("model.safetensors*", "model-*.safetensors", "0_*/model.safetensors", "encoder.safetensors", "heads.safetensors"),
    ("pytorch_model*.bin*", "0_*/pytorch_model.bin"),
    ("flax_model*.msgpack*",),
    ("tf_model*.h5*",),
    ("model_state*.pdparams*",),
    ("*.ckpt*", "checkpoint"),
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r".*\.(json|txt|safetensors|bin|pt|pth|msgpack|h5|hdf5|pdparams|index|zip|model|ckpt(-\d+)?)")


def locate(source: str) -> Path:
    """A local path or TensorFlow prefix as it is, or a Hub model's folder in the cache, downloaded if need be."""
    if storage.is_remote(source):
        return _copy_from_bucket(source, weights=True)
    if local := _local(source):
        return local
    for patterns in _WEIGHTS:
        folder = _download(source, (*_SETTINGS, *patterns))
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def locate_tokenizer(source: str) -> Path:
    if storage.is_remote(source):
        return _copy_from_bucket(source, weights=False)
    return _local(source) or _download(source, ())


def _copy_from_bucket(source: str, weights: bool) -> Path:
    """The copy lasts as long as the process, since weights are mapped from their files."""
    remote = storage.as_path(source)
    with file_errors("read", remote):
        folder, names = remote, list(storage.sizes_in(remote))
        if not names:  # a file or a prefix: it needs its own shards, and the small files beside it
            folder, beside = remote.parent, storage.names_in(remote.parent)
            if not any(name == remote.name or name.startswith(f"{remote.name}.") for name in beside):
                raise BertjaxError(f"{remote} does not exist")
            stem = (
                remote.name.partition(".")[0]
                if remote.name.endswith(".index.json")
                else remote.name.removesuffix(".index")
            )
            own = (name for name in beside if name.startswith(stem) or name.endswith((".json", ".txt", ".model")))
            names = [name for name in own if (folder / name).is_file()]
        copies = contextlib.ExitStack()
        atexit.register(copies.close)
        local = copies.enter_context(storage.scratch_for(folder))
        local.mkdir()
        for name in names:
            if ".." not in name.split("/") and (weights or name in (*tokenizer_files.FILES, remote.name)):
                storage.download(folder / name, local / name)
    return locate(str(local if folder == remote else local / remote.name))


def _local(source: str) -> Path | None:
    path = Path(source).expanduser()
    with file_errors("read", source):
        if source and path.exists():
            return path
        if path.name and path.parent.is_dir():
            parts = (
                one
                for one in path.parent.iterdir()
                if one.name.startswith((f"{path.name}.index", f"{path.name}.data-"))
            )
            if part := next(parts, None):
                return part
    if not _HUB_NAME.fullmatch(source) or _FILE_NAME.fullmatch(source):
        raise BertjaxError(f"{source or repr(source)} does not exist")
    return None


def _download(name: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub  # slow to import, and local models never need it
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """It stays hidden for a model that is already in the cache."""

        __init__ = functools.partialmethod(tqdm.__init__, delay=2)  # type: ignore[assignment]

    tokenizers = (f"{folder}{file}" for file in tokenizer_files.FILES for folder in ("", "0_*/"))
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*tokenizers, *patterns], tqdm_class=Bar))
    except Exception as error:  # its HTTP client, and so its exceptions, differ between versions
        reason = str(error).strip().partition("\n")[0]
        presets = "" if "/" in name else f" or a preset ({some(PRESETS, len(PRESETS))})"
        raise BertjaxError(f"{name!r} is not a local path{presets}, and the Hub did not give it: {reason}") from None
