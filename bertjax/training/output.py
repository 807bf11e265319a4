"""Taking hold of the output folder, on all hosts. One live run has it, and a killed run must not leave it locked."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from bertjax.base import storage
from bertjax.base.drafts import remove_drafts
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.lease import Lease, in_use
from bertjax.base.locks import lock
from bertjax.base.notices import notice
from bertjax.parallel import hosts

_COLAB_DRIVE = "/content/drive"


@contextlib.contextmanager
def holding(output: Path) -> Iterator[Callable[[], None]]:
    """Hold the folder on all hosts, and yield a function that raises if another run has since taken it."""
    with contextlib.ExitStack() as stack:
        if storage.is_remote(output):
            stack.enter_context(_uncached_listings())
        check: Callable[[], None] = _nothing_to_check
        with hosts.together("locking the output folder"):
            if hosts.is_leader():
                check = stack.enter_context(locked(output))
                with file_errors("write", output):
                    remove_drafts(output)
                    remove_drafts(output / "checkpoints")
        if jax.process_count() > 1:
            _check_shared(output)
        if not storage.is_remote(output) and output.resolve().is_relative_to(_COLAB_DRIVE):
            notice("Google Drive uploads late, and keeps deleted checkpoints in its bin, where they still take space")
        yield check


@contextlib.contextmanager
def _uncached_listings() -> Iterator[None]:
    """Let Orbax see what other hosts write. Only fsspec's config reaches the client that it makes."""
    from fsspec.config import conf

    before = dict(conf)
    conf["gs"] = {"use_listings_cache": False} | conf.get("gs", {})
    try:
        yield
    finally:
        conf.clear()
        conf.update(before)


def _check_shared(output: Path) -> None:
    """Refuse a folder in which some host does not see what the leader writes."""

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
    """Lock the folder, and yield a function that raises if another run has since taken it."""
    path = folder / ".lock"
    with contextlib.ExitStack() as stack:
        with file_errors("write", folder):
            if not storage.is_remote(folder) and _ask_the_kernel(path, stack):
                check = _nothing_to_check
            else:
                check = stack.enter_context(contextlib.closing(Lease(path, wait=False))).check
        yield check


def _ask_the_kernel(path: Path, stack: contextlib.ExitStack) -> bool:
    """Take the kernel's lock until `stack` closes. Return False on a file system that has no locks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return stack.enter_context(lock(path, wait=False))
    except BlockingIOError:
        raise in_use(path.parent) from None


def _nothing_to_check() -> None:
    """Stand for the check of a lock that cannot be lost, or that another host holds."""
