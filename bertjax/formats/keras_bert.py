"""A keras-bert model or its weights, in one HDF5 file."""

from pathlib import Path

from bertjax.core.checkpoint import Checkpoint
from bertjax.formats import keras_bert_names as keras_bert
from bertjax.formats.containers import hdf5
from bertjax.formats.importing import Request, Weights

SUFFIXES = (".h5", ".hdf5")


def is_keras_bert(path: Path) -> bool:
    return any(keras_bert.plain_name(name) == keras_bert.WORDS for name in hdf5.open_file(path).tensors)


def read(path: Path, request: Request) -> Checkpoint:
    file = hdf5.open_file(path)
    stated = keras_bert.read_config(file.layers)
    source = {keras_bert.plain_name(name): tensor for name, tensor in file.tensors.items()}
    layers = sum(name.endswith("-FeedForward") for name in file.layers)
    weights = Weights.read(path, source, keras_bert.TABLE, layers, ("Embedding-", "Encoder-"))
    checkpoint = weights.checkpoint(
        "keras-bert", stated, {}, request, request.find_tokenizer(path.parent, has_default=False)
    )
    if stated["activation"] == "gelu_tanh":
        request.announce_gelu(path, "the file does not say which GELU, and keras-bert's changed in June 2020")
    return checkpoint
