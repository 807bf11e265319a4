"""The adapter that a native folder keeps beside its merged weights."""

import dataclasses
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base import settings
from bertjax.base.errors import BertjaxError
from bertjax.core.adapter import Adapter, Factors
from bertjax.formats import adapter_base
from bertjax.formats.containers import safetensors

FILE = "lora.safetensors"


@dataclass(frozen=True)
class _Entry:
    """The manifest's `adapter`."""

    base: str
    checksum: int
    dropout: float
    revision: str | None
    overrides: tuple[str, ...]
    crc32: int
    base_checksum: int | None = None
    base_key: str | None = None
    model_type: str | None = None


def read(folder: Path, entry: Any) -> Adapter:
    """Return the folder's adapter, given the manifest's entry for it."""
    if not isinstance(entry, dict):
        raise BertjaxError("adapter must be an object")
    fields = dataclasses.asdict(settings.build(_Entry, entry))
    path = folder / FILE
    tensors = safetensors.read(path)
    if fields.pop("crc32") != zlib.crc32(path.read_bytes()):
        raise BertjaxError(f"{path} is damaged: its checksum is not the one in the manifest")
    layers = [name.removesuffix("/a") for name in tensors if name.endswith("/a")]
    factors = {}
    for layer in layers:
        factors[layer] = Factors(tensors[f"{layer}/a"], tensors[f"{layer}/b"], tensors[f"{layer}/scale"].item())
    location = adapter_base.recall(fields.pop("base_key"))
    return Adapter(factors, **fields, location=location)


def write(adapter: Adapter, folder: Path) -> dict[str, Any]:
    """Write the adapter's tensors, and return the manifest's entry for it."""
    tensors = {}
    for layer, factors in adapter.factors.items():
        for name, value in factors._asdict().items():
            tensors[f"{layer}/{name}"] = np.asarray(value)
    path = folder / FILE
    safetensors.write(path, tensors)
    fields = {key: value for key, value in vars(adapter).items() if key not in ("factors", "location")}
    entry = _Entry(**fields, base_key=adapter_base.remember(adapter.location), crc32=zlib.crc32(path.read_bytes()))
    return dataclasses.asdict(entry)
