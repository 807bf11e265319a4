"""The one guard on outputs: none may be, or lie among, what its command reads.

A command says what it reads with `data`, `model` and `settings`, and asks `check` before it begins its work.
"""

import glob
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors, read_json
from bertjax.base.folders import files_matching
from bertjax.base.overlap import first_reached
from bertjax.core.model_config import PRESETS
from bertjax.core.run_config import GIVEN_MODEL, RunConfig
from bertjax.formats import adapter_base, peft, serving_file
from bertjax.formats.targets import MODEL_FILES


class Input(NamedTuple):
    """Something that a command reads."""

    role: str
    """Completes the message "it is ...", for an output that is among these files."""
    pattern: str
    """Matches its files, as a glob."""


def check(outputs: Collection[Path], inputs: Iterable[Input]) -> None:
    """Refuse if any file that the command may write or delete is an input. A link counts as the file it leads to."""
    for role, pattern in inputs:
        output = first_reached(pattern, outputs)
        if output:
            raise BertjaxError(f"{output} is another of this command's files: it is {role}; choose another output")


def check_model_folder(folder: Path, inputs: Iterable[Input]) -> None:
    """Refuse if writing a model to this folder, in the place of any earlier one, would touch an input."""
    folder = storage.as_path(folder)
    with file_errors("write", folder):
        names = sorted(files_matching(folder, MODEL_FILES))
    check([folder / name for name in (*names, "config.json", "tokenizer.json")], inputs)


def data(name: str, kind: str = "input") -> list[Input]:
    """Return the inputs for a file, a glob, a folder of data, or `-` for standard input."""
    if name == "-":
        return [Input("standard input", "/dev/stdin")]
    path = storage.as_path(name)
    literal = glob.escape(str(path))
    inputs = [Input(f"the {kind} {name}", literal), Input(f"in the {kind} folder {name}", f"{literal}/*")]
    if glob.has_magic(name) and (storage.is_remote(name) or not os.path.lexists(path)):
        inputs.append(Input(f"among the inputs {name}, or would be on the next run", str(path)))
    return inputs


def model(name: str, subfolder: str | None = None) -> list[Input]:
    """Return the inputs for a model or a tokenizer, as `load` takes it. An adapter brings its base model."""
    if name == GIVEN_MODEL or name in PRESETS:
        return []
    path = _lasting(storage.as_path(f"{name}/{subfolder}" if subfolder else name))
    with file_errors("read", name):
        folder = _folder_of(path)
    if folder is None:
        return []
    patterns = [f"{glob.escape(str(folder))}/{files}" for files in MODEL_FILES]
    if folder != path:
        patterns += [glob.escape(str(path)), f"{glob.escape(str(path))}.data-*", f"{glob.escape(str(path))}.index"]
    elif storage.is_remote(path) or not path.samefile("."):  # a working directory has other files too
        patterns.append(f"{glob.escape(str(path))}/*")
    inputs = [Input(f"among the files of the model {name}", pattern) for pattern in patterns]
    return inputs + _base_of(folder)


def settings(config: RunConfig) -> list[Input]:
    """Return the inputs for all the files and models that the config names."""
    files = [*config.data.train, *config.data.eval, *config.data.corpus, *config.data.queries]
    for listed in config.data.labels, config.tokenizer.add_tokens:
        if len(listed) == 1:  # a single entry may be a file of entries
            files.append(listed[0])
    inputs = []
    for name in files:
        if isinstance(name, str):
            inputs += data(name)
    for source in config.model, config.distill.teacher, config.tokenizer.source:
        if source:
            inputs += model(source)
    return inputs


def _lasting(path: Path) -> Path:
    """Make a local path absolute, as a model may be exported from another working directory than it was loaded in."""
    return path if storage.is_remote(path) else path.absolute()


def _folder_of(path: Path) -> Path | None:
    """Return the folder that holds the model, or None for a name on the Hub."""
    if path.is_dir():
        return path
    is_there = path.exists() or (path.parent / f"{path.name}.index").exists()
    return path.parent if is_there else None


def _base_of(folder: Path) -> list[Input]:
    """Return the inputs for the base model of the adapter in `folder`, wherever that may lie."""
    name = None
    with suppress(BertjaxError):  # most models are no adapters, and reading a damaged one will say so
        name = read_json(folder / peft.CONFIG).get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        return []
    role = f"among the files of the base model of {folder}, which it would replace"
    places = [_lasting(storage.as_path(name)), folder.resolve().parent / name]
    with suppress(BertjaxError):
        key = serving_file.read(folder, "peft").get("base_key")
        places.append(storage.as_path(adapter_base.find(name, folder, key)))
    folders = [place for place in places if storage.is_remote(place) or place.is_dir()]
    return [Input(role, f"{glob.escape(str(place))}/{files}") for place in folders for files in MODEL_FILES]
