"""The file of a saved `FaqIndex`. docs/faq.md has the specification."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_version, file_errors, staged
from bertjax.formats.containers.stored import parsing

VERSION = 1
KIND = "bertjax FAQ index"
_MANIFEST = "faq.json"


def write(path: Path, manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Only an earlier index is ever replaced."""
    with file_errors("write", path):
        if path.is_dir() or (path.exists() and path.stat().st_size and not _is_index(path)):
            raise BertjaxError(f"{path} exists and is not a {KIND}; choose another file name")
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps({"version": VERSION, **manifest}, ensure_ascii=False))
        for name, array in arrays.items():
            archive.writestr(name, array.astype("<f4").tobytes())


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest, and each array flat. The zip format's checksums cover them all."""
    with parsing(path, KIND), zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise ValueError("it is compressed")
        manifest = json.loads(archive.read(_MANIFEST))
        check_version(path, manifest.pop("version", None), VERSION)
        names = set(archive.namelist()) - {_MANIFEST}
        return manifest, {name: np.frombuffer(archive.read(name), "<f4") for name in names}


def _is_index(path: Path) -> bool:
    """By the first entry's name, which even a file that was cut short has."""
    with path.open("rb") as file:
        start = file.read(30 + len(_MANIFEST))
    return start.startswith(b"PK") and start.endswith(_MANIFEST.encode())
