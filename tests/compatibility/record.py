"""How the release, c5ddc48, wrote what these tests compare with. tests/stored/README.md has the command.

It writes only what is missing: a stored file is never written again.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from bertjax.api.setup import Setup  # only the release has this, so no later code can record by mistake
from safetensors.numpy import save_file

import bertjax
from bertjax.training.reporting import FileReporter
from tests.compatibility import runs
from tests.compatibility.runs import MODEL, STORED


def write(path, value, depth):
    """JSON with a line for each entry at that depth."""

    def text(value, level):
        if level == depth or not isinstance(value, dict):
            return json.dumps(value)
        lines = (f"{'  ' * (level + 1)}{json.dumps(key)}: {text(item, level + 1)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{'  ' * level}}}"

    path.write_text(text(value, 0) + "\n")


@contextlib.contextmanager
def among_inputs():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(shutil.copytree(STORED / "inputs", f"{folder}/in")):
        yield


def record_model():
    keys = {"embed.pooling": "max", "embed.normalize": True, "data.max_length": 20, "architecture.num_layers": 1}
    with among_inputs():
        bertjax.train(runs.CLASSIFY, keys).save(MODEL)
        write(STORED / "model_v1.json", runs.answers(bertjax.load(MODEL)), 1)
        bertjax.load(MODEL).export("served", "hf")
        shutil.copy("served/serving.json", STORED / "serving_v1.json")


def terminating(owner, name, call):
    function, calls = getattr(owner, name), itertools.count(1)

    def wrapped(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return function(*arguments)

    return mock.patch.object(owner, name, wrapped)


def anonymous(entry):
    """Without the owner and time, or the files that name the machine and are not read on resuming."""
    if Path(entry.name).name in ("tensorboard", ".lock", "commit_success.txt"):
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def record_interrupted(name, stem):
    stem.parent.mkdir(exist_ok=True)
    with among_inputs():
        model = bertjax.train(runs.INTERRUPTED[name], {"output": "whole"})
        write(stem.with_suffix(".json"), runs.history("whole"), 1)
        save_file(runs.named(model.params), stem.with_suffix(".safetensors"))
        stop = (Setup, "evaluate", 2) if name == "unlogged" else (FileReporter, "advance", 3)
        with terminating(*stop), contextlib.suppress(SystemExit):
            bertjax.train(runs.INTERRUPTED[name])
        with tarfile.open(stem.with_suffix(".tar.xz"), "w:xz") as archive:
            archive.add("run", filter=anonymous)


if __name__ == "__main__":
    if not MODEL.exists():
        record_model()
    for name in runs.INTERRUPTED:
        if not (stem := STORED / "v2_interrupted" / name).with_suffix(".tar.xz").exists():
            record_interrupted(name, stem)
