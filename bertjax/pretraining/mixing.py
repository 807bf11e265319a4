"""Which corpus each row comes from."""

from collections.abc import Iterator, Sequence

import numpy as np

_BITS = 24


def take_turns(serials: np.ndarray, weights: Sequence[float]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each corpus: which entries of `serials` are its turns, and how many turns it had before each.

    Each corpus takes its share, evenly spaced, of the turns that those before it have left.
    """
    left = np.arange(len(serials))
    for index, weight in enumerate(weights):
        share = round(weight / sum(weights[index:]) * 2**_BITS)
        taken = serials * share >> _BITS
        is_own = (serials + 1) * share >> _BITS > taken
        yield left[is_own], taken[is_own]
        left, serials = left[~is_own], (serials - taken)[~is_own]
