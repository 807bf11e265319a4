"""Replacing a model's files in a bucket, which has no renames.

The new files are uploaded to a hidden folder, and the old ones are touched only once a marker says that it is whole.
From then until the last is copied into place, readers take that folder, and the next writer finishes the work.
"""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from bertjax.base import storage
from bertjax.base.lease import Lease
from bertjax.base.replaced import files_matching, is_config

_UPLOAD, _MARKER, _LOCK = ".bertjax-upload", ".bertjax-whole", ".bertjax-lock"


def whole_copy(folder: Path) -> Path:
    return folder / _UPLOAD if (folder / _UPLOAD / _MARKER).exists() else folder


def replace(folder: Path, draft: Path, replaced: Collection[str]) -> None:
    """Put the files of a local `draft` in the place of those that match `replaced`. Writers take turns."""
    upload = folder / _UPLOAD
    with closing(Lease(folder / _LOCK, wait=True)) as lease:
        if whole_copy(folder) == upload:
            _install(folder, replaced)
        storage.remove(upload)
        for name in storage.sizes_in(draft):
            storage.upload(draft / name, upload / name)
        lease.check()
        storage.write_bytes(upload / _MARKER, b"1")
        _install(folder, replaced)


def _install(folder: Path, replaced: Collection[str]) -> None:
    upload = folder / _UPLOAD
    names = storage.sizes_in(upload).keys() - {_MARKER}
    # Other programs know a model by its config, which is absent for as long as the files are mixed.
    for name in sorted(files_matching(folder, replaced), key=is_config, reverse=True):
        storage.remove(folder / name)
    for name in sorted(names, key=is_config):
        storage.copy_object(upload / name, folder / name)
    storage.remove(upload / _MARKER)
    storage.remove(upload)
