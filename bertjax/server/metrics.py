"""What the server tells its operator. Nothing here holds a text or a key."""

import logging
import traceback

import jax
import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from bertjax.data.packing import Shape

_COMPILATIONS = Counter("bertjax_compilations", "Programs compiled, or read from the cache", registry=None)


class Metrics:
    """The counters that `/metrics` gives to Prometheus."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        registry.register(_COMPILATIONS)
        self.requests = Counter("bertjax_requests", "Requests that ended", ["route", "status"], registry=registry)
        self.seconds = Histogram("bertjax_request_seconds", "From headers to answer", ["route"], registry=registry)
        self.truncated = Counter("bertjax_truncated_inputs", "Inputs that were cut", registry=registry)
        self.queue_size = Gauge("bertjax_queue_size", "Requests that wait for the devices", registry=registry)
        self._batches = Counter("bertjax_batches", "Calls of the devices", registry=registry)
        self._tokens = Counter("bertjax_batch_tokens", "Real tokens in those calls", registry=registry)
        self._capacity = Counter("bertjax_batch_capacity", "Tokens with the padding", registry=registry)

    def count_batch(self, lengths: np.ndarray, shape: Shape) -> None:
        """Count one call of the devices, with its real tokens and its room."""
        self._batches.inc()
        self._tokens.inc(int(lengths.sum()))
        self._capacity.inc(shape.rows * shape.length)


def log_failure(what: str, error: BaseException, with_message: bool = False) -> None:
    """Log an error's type and traceback. Its message is left out by default, as it may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    message = f": {error}" if with_message else ""
    logging.getLogger("uvicorn.error").error("%s: %s%s\n%s", what, type(error).__name__, message, frames)


def _count_compilation(event: str, duration_secs: float, **details: str | int) -> None:
    if event.endswith("/backend_compile_duration"):
        _COMPILATIONS.inc()


jax.monitoring.register_event_duration_secs_listener(_count_compilation)
