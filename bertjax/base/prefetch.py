"""Work that runs ahead of its consumer."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch(items: Iterator[T], ahead: int = 2) -> Iterator[T]:
    """Yield the same items, made in a background thread whose errors are raised here. No item may be None."""
    context = contextvars.copy_context()  # which says what notices are due

    def draw() -> T | None:
        return context.run(lambda: next(items, None))

    with ThreadPoolExecutor(1, "bertjax-prefetch") as worker:
        pending = deque(worker.submit(draw) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(worker.submit(draw))
            yield item


def map_ahead(work: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """Map, working on the next item in a background thread. An error is raised after the results before it.

    The items are drawn in this thread, as they may come from a database's cursor or from a pipe that never ends.
    """
    # `done` and `coming` hold one result or none, and `pop` lets go of a result as it is yielded.
    done = [work(item) for item in islice(items, 1)]
    with ThreadPoolExecutor(1, "bertjax-ahead") as worker:
        while done:
            try:
                coming = [worker.submit(contextvars.copy_context().run, work, item) for item in islice(items, 1)]
            except Exception:
                yield done.pop()
                raise
            yield done.pop()
            done = [future.result() for future in coming]
