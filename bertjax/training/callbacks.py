"""The user's functions that watch a run, and may stop it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from bertjax.parallel import hosts

EventKind = Literal["log", "eval", "checkpoint"]


class Event(NamedTuple):
    """What a callback of `bertjax.train` is called with.

    Attributes:
        kind: "log", "eval", or "checkpoint" once that is whole on the disk.
        step: How many updates have been made.
        metrics: The evaluation's for "eval", and otherwise that step's, such as `loss`.

    Examples:
        >>> def stop_when_good(event: bertjax.Event) -> bool:
        ...     return event.kind == "eval" and event.metrics["accuracy"] > 0.9
    """

    kind: EventKind
    step: int
    metrics: dict[str, float]


Callback = Callable[[Event], object]


class Callbacks:
    """Hosts may have different callbacks, or none, and one host's wish to stop holds for all."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self.exist = any(hosts.exchange("counting callbacks", bool(callbacks)))
        self.ask_to_stop = False

    def send(self, kind: EventKind, step: int, metrics: Mapping[str, float]) -> None:
        if self.exist:
            answers = [callback(Event(kind, step, dict(metrics))) for callback in self._callbacks]
            # Only a boolean counts: a logger may return anything, such as how many bytes it wrote.
            stops = any(getattr(answer, "dtype", type(answer)) == bool and answer for answer in answers)  # noqa: E721
            self.ask_to_stop |= any(hosts.exchange("calling back", stops))
