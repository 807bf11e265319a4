"""The writing of a model in any format that can hold it, and the files that a model's folder may have."""

from pathlib import Path

from bertjax.base import storage
from bertjax.base.errors import BertjaxError, suggest
from bertjax.base.files import file_errors
from bertjax.base.folders import contents, staged_folder
from bertjax.core import unrun
from bertjax.core.checkpoint import Checkpoint
from bertjax.formats import native, peft, serving_file, tokenizer_files
from bertjax.formats.registry import FORMATS

WRITERS = {"native": native.write_files, **{to: write for format in FORMATS for to, write in format.writers.items()}}
ONNX = "model.onnx"
STABLEHLO = "model.stablehlo"
STABLEHLO_WEIGHTS = "weights.safetensors"
_SAVED_MODEL = ("saved_model.pb", "fingerprint.pb", "variables/variables.index", "variables/variables.data-*")
MODEL_FILES = (
    *(ONNX, f"{ONNX}.data", STABLEHLO, STABLEHLO_WEIGHTS, *_SAVED_MODEL),
    *native.FILES,
    *peft.FILES,
    serving_file.NAME,
    *tokenizer_files.FILES,
    *(pattern for format in FORMATS for pattern in format.files),
)


def check(folder: Path, to: str, force: bool) -> None:
    """Refuse what can be refused before the model is read."""
    if to not in WRITERS:
        raise BertjaxError(f"unknown format {to!r}; {suggest(to, WRITERS)}")
    folder = storage.as_path(folder)
    with file_errors("write", folder):
        if folder.exists() and not folder.is_dir():
            raise BertjaxError(f"{folder} is a file, and a model is a folder; choose another destination")
        if not force and contents(folder):
            raise BertjaxError(f"{folder} is not empty; choose another folder, or replace its model with --force")


def write(checkpoint: Checkpoint, folder: Path, to: str, force: bool = False) -> None:
    """Write the model in the format `to`. It appears whole or not at all."""
    unrun.refuse(checkpoint.unrun)
    check(folder, to, force)
    with staged_folder(folder, MODEL_FILES) as draft:
        try:
            WRITERS[to](checkpoint, draft)
        except BertjaxError as error:
            if str(draft) in str(error):  # the disk's complaint, and not the format's
                raise
            raise BertjaxError(f"{to} cannot hold this model: {error}") from None
        if to != "native" and serving_file.is_needed(checkpoint, to):
            serving_file.write(checkpoint, draft, to)
