"""What `torch.save` writes: a pickle whose tensors are views of storages, in a zip or (before 1.6) end to end."""

import functools
import io
import math
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_header_size
from bertjax.formats.containers import pickles
from bertjax.formats.containers.pickles import Inert, Persistent, is_call
from bertjax.formats.containers.stored import Stored, leaves, parsing

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_KIND = "PyTorch"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETER = "torch._utils._rebuild_parameter"
_MOST_COMPRESSION = 20  # weights hardly compress, so a member that claims more is not what it says
_DTYPES: dict[str, np.dtype] = {
    f"{name}Storage": np.dtype(dtype)
    for name, dtype in {
        "Double": "<f8",
        "Float": "<f4",
        "Half": "<f2",
        "BFloat16": ml_dtypes.bfloat16,
        "Long": "<i8",
        "Int": "<i4",
        "Short": "<i2",
        "Char": "i1",
        "Byte": "u1",
        "Untyped": "u1",
        "Bool": "?",
    }.items()
}


@dataclass(frozen=True)
class Archive:
    """An opened file, whose tensors are read only when they are asked for."""

    path: Path
    content: Any
    """Holds the saved object, with its classes and tensors inert."""
    storage: Callable[[str], bytes]

    def tensors(self, tree: Any) -> dict[str, Stored]:
        """Return the tensors in some part of `content`, by their dotted names."""
        if is_call(tree, _TENSOR):
            tree = {"tensor": tree}
        if not isinstance(tree, dict):
            held = tree.name if isinstance(tree, Inert) else type(tree).__name__
            raise BertjaxError(f"{self.path} holds a pickled {held}, and not a state dict; nothing in it was run")
        tensors = {}
        with parsing(self.path, _KIND):
            for name, value in leaves(tree).items():
                if is_call(value, _PARAMETER, f"{_PARAMETER}_with_state"):
                    value = value.arguments[0]
                if is_call(value, _TENSOR):
                    tensors[name] = self._view(*value.arguments[:4])
        return tensors

    def _view(self, storage: Persistent, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Stored:
        key, dtype, count = _describe(storage)
        if len(shape) > 8 or not all(isinstance(n, int) and 0 <= n < 1 << 48 for n in (offset, *shape, *strides)):
            raise ValueError("a tensor has an impossible shape")

        def load() -> np.ndarray:
            with parsing(self.path, _KIND):
                content = self.storage(key)
                if len(content) != count * dtype.itemsize or math.prod(shape) > count:
                    raise ValueError(f"storage {key} is not the size of its tensor")
                byte_strides = [stride * dtype.itemsize for stride in strides]
                # NumPy checks that the view stays within the buffer.
                return np.ndarray(shape, dtype, content, offset * dtype.itemsize, byte_strides)

        return Stored(tuple(shape), load)


def open_archive(path: Path) -> Archive:
    """Open a file in either form, without running its pickle."""
    with parsing(path, _KIND), path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            content, storage = _open_zip(path)
        else:
            content, storage = _open_legacy(path, file)
    return Archive(path, content, functools.lru_cache(maxsize=2)(storage))  # many tensors may share one storage


def read(path: Path) -> dict[str, Stored]:
    """Return a state dict's tensors by name."""
    archive = open_archive(path)
    return archive.tensors(archive.content)


def write(path: Path, content: Mapping[str, Any]) -> None:
    """Write nested dicts of float32 arrays and plain values, in the zip form."""
    storages: list[np.ndarray] = []

    def refer(value: Any) -> Any:
        """Replace each array by the call that rebuilds it from its storage."""
        if isinstance(value, Mapping):
            return {key: refer(item) for key, item in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        storage = Persistent(("storage", Inert("torch.FloatStorage"), str(len(storages)), "cpu", value.size))
        storages.append(value)
        strides = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(value.ndim))
        return Inert(_TENSOR, (storage, 0, value.shape, strides, False, Inert("collections.OrderedDict", ())))

    header = io.BytesIO()
    pickles.dump(refer(content), header, protocol=2)
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, data: Any) -> None:
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)  # with no date, so the bytes are repeatable

        add("data.pkl", header.getvalue())
        add("byteorder", "little")
        for key, storage in enumerate(storages):
            add(f"data/{key}", np.ascontiguousarray(storage, "<f4").data.cast("B"))
        add("version", "3\n")


def check_expansion(path: Path, size: int) -> None:
    """Refuse a zip file whose members claim to hold `size` bytes, if that is far more than its own size."""
    if size > _MOST_COMPRESSION * path.stat().st_size:
        raise ValueError(f"it claims to hold {size:,} bytes")


def _open_zip(path: Path) -> tuple[Any, Callable[[str], bytes]]:
    archive = zipfile.ZipFile(path)  # closed when the last of its tensors is dropped
    root = archive.namelist()[0].partition("/")[0]

    def member(name: str) -> bytes:
        info = archive.getinfo(f"{root}/{name}")
        check_expansion(path, info.file_size)
        return archive.read(info)

    check_header_size(path, archive.getinfo(f"{root}/data.pkl").file_size)
    if f"{root}/byteorder" in archive.namelist() and member("byteorder") != b"little":
        raise BertjaxError(f"{path} was saved on a big-endian machine, which is not supported")
    return pickles.load(io.BytesIO(member("data.pkl"))), lambda key: member(f"data/{key}")


def _open_legacy(path: Path, file: BinaryIO) -> tuple[Any, Callable[[str], bytes]]:
    if pickles.load(file) != _LEGACY_MAGIC:
        raise ValueError("it is a plain pickle, and nothing in it was run")
    _version = pickles.load(file)
    _system = pickles.load(file)
    references: list[Persistent] = []
    content = pickles.load(file, references)
    sizes = {}
    for reference in references:
        key, dtype, count = _describe(reference)
        sizes[key] = count * dtype.itemsize
    keys = pickles.load(file)
    starts = {}
    end = file.tell()
    for key in keys:  # each storage follows its count of elements
        starts[key] = end + 8
        end += 8 + sizes[key]
    if end > path.stat().st_size:
        raise EOFError(f"its tensors need {end:,} bytes")

    def storage(key: str) -> bytes:
        with path.open("rb") as file:
            file.seek(starts[key])
            return file.read(sizes[key])

    return content, storage


def _describe(storage: Persistent) -> tuple[str, np.dtype, int]:
    """Return a storage's key, dtype and number of elements."""
    _, storage_class, key, _device, count, *view = storage.key
    name = storage_class.name.rpartition(".")[2]
    if name not in _DTYPES or any(view) or not isinstance(key, str) or not isinstance(count, int) or count < 0:
        raise ValueError(f"it has a {name} that bertjax cannot read")
    return key, _DTYPES[name], count
