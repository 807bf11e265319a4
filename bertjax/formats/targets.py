"""Writing a model in any format that can hold it."""

import functools
from collections.abc import Callable
from pathlib import Path

from bertjax.base import storage
from bertjax.base.errors import BertjaxError, suggest
from bertjax.base.files import file_errors, staged_folder
from bertjax.core.checkpoint import Checkpoint
from bertjax.formats import google, hf, megatron, native, paddle, sentence_transformers, tokenizer_files

WRITERS: dict[str, Callable[[Checkpoint, Path], None]] = {
    "native": native.write_files,
    "hf": hf.write,
    "torch": functools.partial(hf.write, name=hf.TORCH),
    "tf1": google.write,
    "paddle": paddle.write,
    "megatron": megatron.write,
}
# An earlier model's files. Left beside a new one, they could be read in its place.
MODEL_FILES = (
    *native.FILES,
    *tokenizer_files.FILES,
    *("config.json", google.CONFIG, paddle.OLD_CONFIG, google.STATE, f"{google.PREFIX}.*"),
    *(
        f"{Path(name).stem}{shard}{Path(name).suffix}*"
        for name in (*hf.BACKENDS, paddle.WEIGHTS)
        for shard in ("", "-*-of-*")
    ),
    *(sentence_transformers.MODULES, sentence_transformers.SETTINGS, "[0-9]_Pooling", "[0-9]_Dense"),
    *(megatron.TRACKER, megatron.RELEASE),
)


def check(folder: Path, to: str, force: bool) -> None:
    """What can be refused before the model is read."""
    if to not in WRITERS:
        raise BertjaxError(f"unknown format {to!r}; {suggest(to, WRITERS)}")
    folder = storage.as_path(folder)
    with file_errors("write", folder):
        if folder.exists() and not folder.is_dir():
            raise BertjaxError(f"{folder} is a file, and a model is a folder; choose another destination")
        if not force and storage.names_in(folder):
            raise BertjaxError(f"{folder} is not empty; choose another folder, or replace its model with --force")


def write(checkpoint: Checkpoint, folder: Path, to: str, force: bool = False) -> None:
    check(folder, to, force)
    with staged_folder(folder, MODEL_FILES) as draft:
        try:
            WRITERS[to](checkpoint, draft)
        except BertjaxError as error:
            if str(draft) in str(error):  # the disk's complaint, and not the format's
                raise
            raise BertjaxError(f"{to} cannot hold this model: {error}") from None
