"""Array helpers for runs of different lengths, so that no batch needs a Python loop over its tokens."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each run starts when they are laid end to end, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Join `arange(start, start + length)` for each run."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def digest(*arrays: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.int64(array.size).tobytes())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:16]


def in_chunks(
    items: Iterable[Item], size_of: Callable[[Item], int], limit: int, most_items: int | None = None
) -> Iterator[list[Item]]:
    """Yield lists of the items. Each ends once its sizes reach `limit`, or once it has `most_items`."""
    chunk = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size >= limit or len(chunk) == most_items:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk
