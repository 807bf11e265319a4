"""A LoRA adapter as plain data. A model's weights always have it merged in; it is kept to be written out again."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bertjax.core.schema import Params, flatten, unflatten


class Factors(NamedTuple):
    """A kernel gains `scale * a @ b`."""

    a: Any
    """[in, rank]"""
    b: Any
    """[rank, out]"""
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    factors: Mapping[str, Factors]
    """By the encoder's dense layers, such as `encoder/layer_0/attention/query`"""
    base: str
    """The model that it adapts, by a name that is safe to share: a Hub name, or a path that starts with ./"""
    checksum: int
    """Of the encoder that has it merged in"""
    dropout: float = 0.0
    revision: str | None = None
    overrides: tuple[str, ...] = ()
    """The config keys that made the adapted model differ from `base`"""
    base_checksum: int | None = None
    """The base's `layers_checksum`, which tells it from another model of the same name"""
    model_type: str | None = None
    """The family that the base is stored as, whose names PEFT knows its modules by"""
    location: str | None = None
    """The base's whole path, which is never written with the model"""

    def is_in(self, params: Params) -> bool:
        """False once the encoder has been changed in another way too."""
        return encoder_checksum(params) == self.checksum

    def with_overrides(self, keys: Iterable[str]) -> Self:
        return replace(self, overrides=tuple(sorted({*self.overrides, *keys})))


def encoder_checksum(params: Params) -> int:
    checksum = 0
    for _, tensor in sorted(flatten(params["encoder"]).items()):
        checksum = zlib.crc32(np.ascontiguousarray(tensor, np.float32).data, checksum)
    return checksum


def layers_checksum(params: Params) -> int:
    """Of the encoder without its tables, which may be cut or grown on loading."""
    return encoder_checksum({"encoder": {name: x for name, x in params["encoder"].items() if name != "embeddings"}})


def merged(params: Params, factors: Mapping[str, Factors]) -> Params:
    tensors = flatten(params)
    for name, (a, b, scale) in factors.items():
        tensors[f"{name}/kernel"] = tensors[f"{name}/kernel"] + a @ (scale * b)
    return unflatten(tensors)


def summed(first: Mapping[str, Factors], second: Mapping[str, Factors]) -> dict[str, Factors]:
    """Two adapters as one, whose rank is the sum of theirs."""

    def add(one: Factors, other: Factors) -> Factors:
        return Factors(np.hstack([one.a, other.a]), np.vstack([one.scale * one.b, other.scale * other.b]), 1.0)

    return {**first, **second} | {name: add(first[name], second[name]) for name in first if name in second}
