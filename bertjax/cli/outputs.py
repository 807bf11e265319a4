"""What each verb writes and reads, which the guard compares before the verb starts."""

import os
from argparse import Namespace
from pathlib import Path

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.cli.embed import writes_shards
from bertjax.core.run_config import read_run_config
from bertjax.formats import guard

# Options go by their names in any verb, so a new verb that uses these names is guarded as it is.
_DATA = "config", "file", "files", "pairs", "corpus", "queries", "qrels", "request", "support", "out_of_scope"
_MODELS = "model", "rerank", "tokenizer"
_WRITTEN_FILES = "output", "trec_run", "hlo"

# One file of each kind that these verbs write into their folders.
_PREPARED = "corpus.json", "examples.json", "tokenizer.json", "00000.npz", "00000-00000.tokens", "progress/plan.json"
_SHARDS = "vectors.json", "00000-00000.npz", "progress/00000.json"


def check(options: Namespace) -> None:
    """`train` is guarded by the run itself, which knows its files."""
    data = [one for name in _given(options, *_DATA) for one in guard.data(name)]
    index = [one for name in _given(options, "index") for one in guard.data(name, "index")]
    if os.path.isfile("/dev/stdout"):  # noqa: PTH113 (Path.is_file may raise)
        guard.check([Path("/dev/stdout")], data + index)
    if not _given(options, *_WRITTEN_FILES, "save_index", "destination"):
        return
    inputs = data + [one for name in _given(options, *_MODELS) for one in guard.model(name)]
    inputs += guard.settings(read_run_config(getattr(options, "config", None), options.overrides))
    for name in _given(options, "destination"):
        guard.check_model_folder(storage.as_path(name), inputs)
    for name in _given(options, "save_index"):  # which may be the index that it adds to
        _check_file(storage.as_path(name), inputs)
        index += guard.data(name, "index")
    for name in _given(options, *_WRITTEN_FILES):
        output = storage.as_path(name)
        if files := _files_in_folder(options):
            guard.check([output / file for file in files], inputs)
        else:
            _check_file(output, inputs + index)


def _given(options: Namespace, *names: str) -> list[str]:
    values = (getattr(options, name, None) or [] for name in names)
    return [one for value in values for one in ([value] if isinstance(value, str) else value)]


def _files_in_folder(options: Namespace) -> tuple[str, ...]:
    """Nothing if the output is a single file."""
    if options.verb == "prepare":
        return _PREPARED
    return _SHARDS if options.verb == "embed" and writes_shards(options.output) else ()


def _check_file(path: Path, inputs: list[guard.Input]) -> None:
    """The work may take hours, so a place that cannot be written is refused now too."""
    with file_errors("write", path):
        is_stream = storage.is_stream(path)
        if is_stream and not path.is_file():  # such as the terminal that is standard input too
            return
        guard.check([path], inputs)
        if is_stream or storage.is_remote(path):
            return
        if path.is_dir():
            raise BertjaxError(f"{path} is a folder; choose a file name")
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise BertjaxError(f"cannot write {path}: {folder} is not a folder that you may write to")
