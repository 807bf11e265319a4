"""The model, as pure Flax modules. The layers named here are public."""

from bertjax.nn.conv import FC, BatchNorm, Conv2D, Embedding, Pool2D

__all__ = ["FC", "BatchNorm", "Conv2D", "Embedding", "Pool2D"]
