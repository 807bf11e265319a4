"""Keras' HDF5 files, read without Keras."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_header_size
from bertjax.formats.containers.stored import Stored, parsing

SUFFIXES = (".h5", ".hdf5")
_KIND = "Keras HDF5"
_MOST_COMPRESSION = 20


class KerasFile(NamedTuple):
    """The tensors and layers of an opened file."""

    tensors: dict[str, Stored]
    """Maps each path to its tensor. A path has the layer, its scopes, and the weight's name without `:0`."""
    layers: dict[str, dict[str, Any]]
    """Maps each layer's name to its config. It is empty for a file of weights alone."""


def open_file(path: Path) -> KerasFile:
    """Open a file, leaving its tensors to be read on demand."""
    with parsing(path, _KIND, OSError):
        try:
            import h5py
        except ImportError:
            remedy = "install bertjax's `keras` extra, or run `pip install h5py`"
            raise BertjaxError(f"reading {path} needs h5py; {remedy}") from None
        file = h5py.File(path, "r")  # closed when the last of its tensors is dropped
        tensors = {}

        def visit(name: str, node: Any) -> None:
            if isinstance(node, h5py.Dataset):
                tensors[name.removeprefix("model_weights/").removesuffix(":0")] = _on_demand(path, node)

        file.visititems(visit)
        description = file.attrs.get("model_config", '{"config": {}}')
        check_header_size(path, len(description))
        layers = json.loads(description).get("config", {}).get("layers", [])
        return KerasFile(tensors, {layer["name"]: dict(layer["config"]) for layer in layers})


def _on_demand(path: Path, dataset: Any) -> Stored:
    def load() -> np.ndarray:
        with parsing(path, _KIND, OSError):
            if dataset.external or dataset.is_virtual or dataset.nbytes > _MOST_COMPRESSION * path.stat().st_size:
                raise ValueError(f"{dataset.name} is not stored in it")
            return np.asarray(dataset[()])

    return Stored(tuple(dataset.shape), load)
