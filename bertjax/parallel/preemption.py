"""SIGTERM, turned into an answer that all hosts get at the same point of the run."""

import itertools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
from jax.experimental import multihost_utils

_asked: ContextVar[threading.Event | None] = ContextVar("asked", default=None)
_polls = itertools.count()


class Preempted(SystemExit):
    """Ends the process with the status that SIGTERM would have given it."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextmanager
def watching() -> Iterator[None]:
    """Within the block SIGTERM only makes `is_due` true. With several hosts JAX's runtime catches it."""
    asked = threading.Event()
    catches = jax.process_count() == 1 and threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, lambda *_: asked.set()) if catches else None
    token = _asked.set(asked)
    try:
        yield
    finally:
        _asked.reset(token)
        if catches:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def is_due() -> bool:
    """Every host must ask equally often. It does not wait for the others."""
    if (asked := _asked.get()) is None:
        return False
    has_service = getattr(jax.config, "jax_enable_preemption_service", True)  # older versions cannot turn it off
    if has_service and multihost_utils.reached_preemption_sync_point(next(_polls)):
        asked.set()
    return asked.is_set()
