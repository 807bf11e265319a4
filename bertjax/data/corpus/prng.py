"""Random numbers by key, so that a row comes out the same whichever batch, or host, builds it."""

import math

import numpy as np

_ROUNDS = 3


def derive(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Return an unrelated key for each key and counter (SplitMix64). They broadcast."""
    x = keys + (np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Return floats in [0, 1)."""
    return (derive(keys, counters) >> np.uint64(11)) * 2.0**-53


def below(limits: np.ndarray | int, keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Return integers in [0, limit)."""
    return (uniform(keys, counters) * limits).astype(np.int64)


def shuffled(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Return where each index goes in its key's permutation of `range(size)`, without making the permutation.

    A Feistel network permutes a rectangle just over `size`, and whatever lands outside goes through it again.
    """
    width = math.isqrt(size - 1) + 1
    height = -(-size // width)
    places = indices.copy()
    pending = np.arange(len(indices))
    while pending.size:
        y, x = np.divmod(places[pending], width)
        for turn in range(_ROUNDS):
            key = derive(keys[pending], turn)
            x = (x + below(width, key, 2 * y)) % width
            y = (y + below(height, key, 2 * x + 1)) % height
        places[pending] = y * width + x
        pending = pending[places[pending] >= size]
    return places
