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


def read(folder: Path, values: Any) -> Adapter:
    if not isinstance(values, dict):
        raise BertjaxError("adapter must be an object")
    fields, tensors = dataclasses.asdict(settings.build(_Entry, values)), safetensors.read(folder / FILE)
    if fields.pop("crc32") != zlib.crc32((folder / FILE).read_bytes()):
        raise BertjaxError(f"{folder / FILE} is damaged: its checksum is not the one in the manifest")
    names = (name.removesuffix("/a") for name in tensors if name.endswith("/a"))
    factors = {
        name: Factors(tensors[f"{name}/a"], tensors[f"{name}/b"], tensors[f"{name}/scale"].item()) for name in names
    }
    location = adapter_base.recall(fields.pop("base_key"))
    return Adapter(factors, **fields, location=location)


def write(adapter: Adapter, folder: Path) -> dict[str, Any]:
    """Gives the manifest's entry."""
    tensors = {
        f"{name}/{key}": np.asarray(x) for name, one in adapter.factors.items() for key, x in one._asdict().items()
    }
    safetensors.write(folder / FILE, tensors)
    fields = {key: value for key, value in vars(adapter).items() if key not in ("factors", "location")}
    fields["base_key"] = adapter_base.remember(adapter.location)
    return dataclasses.asdict(_Entry(**fields, crc32=zlib.crc32((folder / FILE).read_bytes())))
