"""A LoRA adapter as plain data. A model's weights always have it merged in; it is kept to be written out again."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bertjax.core.schema import Params, flatten, unflatten


class Factors(NamedTuple):
    """One dense layer's adapter. Its kernel gains `scale * a @ b`."""

    a: Any
    """[in, rank]"""
    b: Any
    """[rank, out]"""
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """The factors of a LoRA adapter, and the model that they belong on."""

    factors: Mapping[str, Factors]
    """The factors of each adapted dense layer, by its name, such as `encoder/layer_0/attention/query`."""
    base: str
    """The model that it adapts, by a name that is safe to share: a Hub name, or a path that starts with ./."""
    checksum: int
    """The `encoder_checksum` of the model that has it merged in."""
    dropout: float = 0.0
    revision: str | None = None
    """The base's revision on the Hub."""
    overrides: tuple[str, ...] = ()
    """The config keys that made the adapted model differ from `base`."""
    base_checksum: int | None = None
    """The base's `layers_checksum`, which tells it from another model of the same name."""
    model_type: str | None = None
    """The family that the base is stored as, whose names PEFT knows its modules by."""
    location: str | None = None
    """The base's whole path, which is never written with the model."""

    def is_in(self, params: Params) -> bool:
        """Say whether these parameters are the base with this adapter merged in, and changed in no other way."""
        return encoder_checksum(params) == self.checksum

    def with_overrides(self, keys: Iterable[str]) -> Self:
        """Return the adapter with these config keys among its `overrides`."""
        return replace(self, overrides=tuple(sorted({*self.overrides, *keys})))


def encoder_checksum(params: Params) -> int:
    """Return the CRC-32 of the encoder's tensors, in the order of their names."""
    checksum = 0
    for _, tensor in sorted(flatten(params["encoder"]).items()):
        checksum = zlib.crc32(np.ascontiguousarray(tensor, np.float32).data, checksum)
    return checksum


def layers_checksum(params: Params) -> int:
    """Return the checksum of the encoder without its tables, which may be cut or grown on loading."""
    layers = {name: part for name, part in params["encoder"].items() if name != "embeddings"}
    return encoder_checksum({"encoder": layers})


def merged(params: Params, factors: Mapping[str, Factors]) -> Params:
    """Return the parameters with each layer's factors added to its kernel."""
    tensors = flatten(params)
    for name, (a, b, scale) in factors.items():
        tensors[f"{name}/kernel"] = tensors[f"{name}/kernel"] + a @ (scale * b)
    return unflatten(tensors)


def summed(first: Mapping[str, Factors], second: Mapping[str, Factors]) -> dict[str, Factors]:
    """Return two adapters as one, whose rank is the sum of theirs."""
    factors = {**first, **second}
    for name in first.keys() & second.keys():
        a = np.hstack([first[name].a, second[name].a])
        b = np.vstack([first[name].scale * first[name].b, second[name].scale * second[name].b])
        factors[name] = Factors(a, b, 1.0)
    return factors
