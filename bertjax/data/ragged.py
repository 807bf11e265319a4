"""Array helpers for runs of different lengths, so that no batch needs a Python loop over its tokens."""

import hashlib

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts when they are laid end to end, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each run, joined."""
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
