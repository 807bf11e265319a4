"""Work that runs ahead of its consumer."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterator[T], ahead: int = 2) -> Iterator[T]:
    """The same items, none of them None, made in a background thread. Its errors are raised here."""
    with ThreadPoolExecutor(1, "bertjax-prefetch") as worker:
        pending = deque(worker.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(worker.submit(next, items, None))
            yield item
