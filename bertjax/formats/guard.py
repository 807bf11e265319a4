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
from bertjax.base.overlap import first_reached
from bertjax.base.replaced import files_matching
from bertjax.core.model_config import PRESETS
from bertjax.core.run_config import GIVEN_MODEL, RunConfig
from bertjax.formats import adapter_base, peft, serving_file
from bertjax.formats.targets import MODEL_FILES


class Input(NamedTuple):
    role: str
    """What a message says that the output is"""
    pattern: str
    """A glob for its files"""


def check(outputs: Collection[Path], inputs: Iterable[Input]) -> None:
    """`outputs` are the files that the command may write or delete. Links count as the files that they lead to."""
    for role, pattern in inputs:
        if output := first_reached(pattern, outputs):
            raise BertjaxError(f"{output} is another of this command's files: it is {role}; choose another output")


def check_model_folder(folder: Path, inputs: Iterable[Input]) -> None:
    """For a command that writes a model there, in the place of any earlier one."""
    folder = storage.as_path(folder)
    with file_errors("write", folder):
        names = sorted(files_matching(folder, MODEL_FILES))
    check([folder / name for name in (*names, "config.json", "tokenizer.json")], inputs)


def data(name: str, kind: str = "input") -> list[Input]:
    """A file, a glob, a folder of data, or `-` for standard input."""
    if name == "-":
        return [Input("standard input", "/dev/stdin")]
    path = storage.as_path(name)
    literal = glob.escape(str(path))
    inputs = [Input(f"the {kind} {name}", literal), Input(f"in the {kind} folder {name}", f"{literal}/*")]
    if glob.has_magic(name) and (storage.is_remote(name) or not os.path.lexists(path)):
        inputs.append(Input(f"among the inputs {name}, or would be on the next run", str(path)))
    return inputs


def model(name: str, subfolder: str | None = None) -> list[Input]:
    """A model or a tokenizer, as `load` takes it. An adapter brings its base model."""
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


def settings(run: RunConfig) -> list[Input]:
    """All that the config keys name."""
    files = [*run.data.train, *run.data.eval, *run.data.corpus, *run.data.queries]
    files += [listed[0] for listed in (run.data.labels, run.tokenizer.add_tokens) if len(listed) == 1]
    models = [run.model, run.distill.teacher, run.tokenizer.source]
    inputs = [one for name in files if isinstance(name, str) for one in data(name)]
    return inputs + [one for name in models if name for one in model(name)]


def _lasting(path: Path) -> Path:
    """A model may be exported from another working directory than it was loaded in."""
    return path if storage.is_remote(path) else path.absolute()


def _folder_of(path: Path) -> Path | None:
    """None for a name on the Hub."""
    if path.is_dir():
        return path
    is_there = path.exists() or (path.parent / f"{path.name}.index").exists()
    return path.parent if is_there else None


def _base_of(folder: Path) -> list[Input]:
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
    found = [place for place in places if storage.is_remote(place) or place.is_dir()]
    return [Input(role, f"{glob.escape(str(place))}/{files}") for place in found for files in MODEL_FILES]
