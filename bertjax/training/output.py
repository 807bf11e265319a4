"""Taking hold of the output folder, on all hosts. One live run has it, and a killed run must not leave it locked."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors, remove_drafts
from bertjax.base.notices import notice, status
from bertjax.parallel import hosts

_COLAB_DRIVE = "/content/drive"
_RENEWAL_SECONDS, _EXPIRY_SECONDS = 3.0, 15.0


@contextlib.contextmanager
def holding(output: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if another run has since taken the folder."""
    with contextlib.ExitStack() as stack:
        if storage.is_remote(output):
            stack.enter_context(_uncached_listings())
        with hosts.together("locking the output folder"):
            check = stack.enter_context(locked(output)) if hosts.is_leader() else lambda: None
            if hosts.is_leader():
                remove_drafts(output)
                remove_drafts(output / "checkpoints")
        if jax.process_count() > 1:
            _check_shared(output)
        if not storage.is_remote(output) and output.resolve().is_relative_to(_COLAB_DRIVE):
            notice("Google Drive uploads late, and keeps deleted checkpoints in its bin, where they still take space")
        yield check


@contextlib.contextmanager
def _uncached_listings() -> Iterator[None]:
    """Orbax must see what other hosts write, and only fsspec's config reaches the client that it makes."""
    from fsspec.config import conf

    before = dict(conf)
    conf["gs"] = {"use_listings_cache": False} | conf.get("gs", {})
    try:
        yield
    finally:
        conf.clear()
        conf.update(before)


def _check_shared(output: Path) -> None:
    def leave_mark() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        with file_errors("write", output):
            storage.write_bytes(output / name, b"1")
        return name

    mark = output / hosts.from_leader("marking the output folder", leave_mark)
    try:
        with hosts.together("finding the output folder"), file_errors("read", output):
            if not mark.exists():
                raise BertjaxError(
                    f"{output} is not the folder that host 0 writes to; "
                    "set output to a gs:// path, or to a disk that all hosts share"
                )
    finally:
        if hosts.is_leader():
            storage.remove(mark)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if another run has since taken the folder."""
    path = folder / ".lock"
    with contextlib.ExitStack() as stack:
        with file_errors("write", folder):
            if not storage.is_remote(folder) and _ask_the_kernel(path, stack):
                check = lambda: None  # noqa: E731
            else:
                check = stack.enter_context(contextlib.closing(_Lease(path))).check
        yield check


def _ask_the_kernel(path: Path, stack: contextlib.ExitStack) -> bool:
    """Its lock ends with the process. False where there are no such locks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = stack.enter_context(path.open("a"))
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _in_use(path) from None
    except (ImportError, OSError):
        file.close()
        return False
    return True


class _Lease:
    """A file that its owner keeps rewriting. A newcomer watches whether it changes, so no clocks are compared."""

    def __init__(self, path: Path) -> None:
        self._path, self._owner, self._closed = path, uuid.uuid4().hex.encode(), threading.Event()
        if found := self._read():
            status(f"waiting up to {_EXPIRY_SECONDS:.0f} s to see whether another run still uses {path.parent}")
            deadline = time.monotonic() + _EXPIRY_SECONDS
            while time.monotonic() < deadline:
                time.sleep(_RENEWAL_SECONDS / 3)
                if self._read() not in (found, b""):
                    raise _in_use(path)
        self._write()
        self._renewer = threading.Thread(target=self._renew, name="bertjax-lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        with file_errors("read", self._path):
            if (found := self._read()) and not found.startswith(self._owner):
                raise _in_use(self._path)

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        with contextlib.suppress(BertjaxError), file_errors("write", self._path):
            self.check()
            storage.remove(self._path)

    def _renew(self) -> None:
        while not self._closed.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(BertjaxError), file_errors("write", self._path):  # the next try may succeed
                self.check()
                self._write()

    def _read(self) -> bytes:
        try:
            return storage.read_range(self._path, 0, 64)
        except FileNotFoundError:
            return b""

    def _write(self) -> None:
        storage.write_bytes(self._path, self._owner + uuid.uuid4().hex.encode())


def _in_use(path: Path) -> BertjaxError:
    return BertjaxError(f"another run is using {path.parent}; stop it first, or choose another output")
