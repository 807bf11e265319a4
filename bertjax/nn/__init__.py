"""The model as ordinary Flax modules, and the layers that Paddle users know."""

from bertjax.nn.compute import Compute
from bertjax.nn.conv import FC, BatchNorm, Conv2D, Embedding, Pool2D
from bertjax.nn.encoder import Encoder, Layer
from bertjax.nn.heads import Classifier, MaskedLm, Pooler

__all__ = [
    "FC",
    "BatchNorm",
    "Classifier",
    "Compute",
    "Conv2D",
    "Embedding",
    "Encoder",
    "Layer",
    "MaskedLm",
    "Pool2D",
    "Pooler",
]
