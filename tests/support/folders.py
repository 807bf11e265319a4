"""Copies of the reference checkpoints, changed as other programs leave them."""

import json
import shutil

import numpy as np

from bertjax.formats.containers import safetensors
from tests.support.helpers import REFERENCE

CLASSIFIER = REFERENCE / "adapters/lora-classifier/base"
ADAPTER = REFERENCE / "adapters/lora-classifier/adapter"
EMBEDDER = REFERENCE / "modern/st-prompts-dense/model"


def copy(source, destination):
    return shutil.copytree(source, destination, dirs_exist_ok=True)


def read_json(path):
    return json.loads(path.read_text())


def update_json(path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | changes))


def change_tensors(folder, change, name="model.safetensors"):
    tensors = {key: np.array(tensor) for key, tensor in safetensors.read(folder / name).items()}
    safetensors.write(folder / name, change(tensors))


def add_tensors(folder, *names):
    change_tensors(folder, lambda tensors: tensors | {name: np.ones((3, 3), np.float32) for name in names})


def list_modules(folder, *kinds):
    """A kind with a dot in it is another library's class."""
    listing = [
        {
            "path": f"{place}_{kind.rpartition('.')[2]}" if place else "",
            "type": kind if "." in kind else f"sentence_transformers.models.{kind}",
        }
        for place, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(listing))


def reranker(folder, **config):
    """A cross-encoder with one output, as published ones are stored."""
    copy(CLASSIFIER, folder)
    change_tensors(folder, lambda old: old | {name: x[:1] for name, x in old.items() if name.startswith("classifier.")})
    update_json(folder / "config.json", id2label={"0": "LABEL_0"}, label2id={"LABEL_0": 0}, **config)
    return folder
