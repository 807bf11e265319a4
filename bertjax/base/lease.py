"""Holding a folder for one run: by the kernel's lock, or by a lease where it has none, as in a bucket."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.locks import lock
from bertjax.base.notices import status

LOCK = ".lock"
_RENEWAL_SECONDS = 3.0
_EXPIRY_SECONDS = 15.0


@contextlib.contextmanager
def hold_folder(folder: Path, lock_file: str = LOCK) -> Iterator[Callable[[], None]]:
    """Hold a folder, or refuse if a live run does. Yield a function that raises if another has since taken over."""
    path = folder / lock_file
    with contextlib.ExitStack() as stack:
        lease = None
        with file_errors("write", folder):
            if not _ask_the_kernel(path, folder, stack):
                lease = stack.enter_context(contextlib.closing(Lease(path, wait=False, folder=folder)))
        yield lease.check if lease else lambda: None


def _ask_the_kernel(path: Path, folder: Path, stack: contextlib.ExitStack) -> bool:
    """Lock `path` until the stack closes. Return False where the kernel has no locks."""
    if storage.is_remote(path):
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return stack.enter_context(lock(path, wait=False))
    except BlockingIOError:
        raise in_use(folder) from None


class Lease:
    """A file that its owner keeps rewriting. A newcomer watches whether it changes, so no clocks are compared."""

    def __init__(self, path: Path, *, wait: bool, folder: Path | None = None) -> None:
        """Take the lease. Without `wait`, a live owner is an error, which names `folder` or else the file's own."""
        self._path = path
        self._folder = folder or path.parent
        self._owner = uuid.uuid4().hex.encode()
        self._closed = threading.Event()
        if not self._take():
            status(f"waiting to see whether another run still uses {self._folder}")
            while not self._take():
                if self._has_live_owner() and not wait:
                    raise in_use(self._folder)
        self._renewer = threading.Thread(target=self._renew, name="bertjax-lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raise if another run has taken over."""
        with file_errors("read", self._path):
            content = self._read()
        if content and not content.startswith(self._owner):
            raise in_use(self._folder)

    def close(self) -> None:
        """Stop renewing, and remove the file unless it is now another run's."""
        self._closed.set()
        self._renewer.join()
        with contextlib.suppress(BertjaxError), file_errors("write", self._path):
            self.check()
            storage.remove(self._path)

    def _take(self) -> bool:
        content = self._read()
        if content:
            return False
        try:
            self._write(must_be_new=content is None)  # an empty file is what the kernel's lock leaves
        except FileExistsError:
            return False
        return True

    def _has_live_owner(self) -> bool:
        """Watch the file until it changes or goes. One that expires is removed."""
        first = self._read()
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 3)
            content = self._read()
            if content is None:
                return False
            if content not in (first, b""):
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
    """Return the error for a folder that another run holds."""
    return BertjaxError(f"another run is using {folder}; stop it first, or choose another output")
