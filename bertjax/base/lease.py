"""A lock for where the kernel has none, as in a bucket."""

import contextlib
import threading
import time
import uuid
from pathlib import Path

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.notices import status

_RENEWAL_SECONDS, _EXPIRY_SECONDS = 3.0, 15.0


class Lease:
    """A file that its owner keeps rewriting. A newcomer watches whether it changes, so no clocks are compared."""

    def __init__(self, path: Path, *, wait: bool) -> None:
        """Without `wait`, a live owner is an error."""
        self._path = path
        self._owner = uuid.uuid4().hex.encode()
        self._closed = threading.Event()
        if not self._take():
            status(f"waiting to see whether another run still uses {path.parent}")
            while not self._take():
                if self._has_live_owner() and not wait:
                    raise in_use(path.parent)
        self._renewer = threading.Thread(target=self._renew, name="bertjax-lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raise if another has taken over."""
        with file_errors("read", self._path):
            if (found := self._read()) and not found.startswith(self._owner):
                raise in_use(self._path.parent)

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        with contextlib.suppress(BertjaxError), file_errors("write", self._path):
            self.check()
            storage.remove(self._path)

    def _take(self) -> bool:
        if found := self._read():
            return False
        try:
            self._write(must_be_new=found is None)  # an empty file is what the kernel's lock leaves
        except FileExistsError:
            return False
        return True

    def _has_live_owner(self) -> bool:
        """Watch the file until it changes or goes. One that expires is removed."""
        first = self._read()
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 3)
            found = self._read()
            if found is None:
                return False
            if found not in (first, b""):
                return True
        storage.remove(self._path)
        return False

    def _renew(self) -> None:
        while not self._closed.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(BertjaxError), file_errors("write", self._path):  # the next try may succeed
                self.check()
                self._write()

    def _read(self) -> bytes | None:
        try:
            return storage.read_range(self._path, 0, 64)
        except FileNotFoundError:
            return None

    def _write(self, must_be_new: bool = False) -> None:
        storage.write_bytes(self._path, self._owner + uuid.uuid4().hex.encode(), must_be_new=must_be_new)


def in_use(folder: Path) -> BertjaxError:
    return BertjaxError(f"another run is using {folder}; stop it first, or choose another output")
