"""How a slice's chips are linked, after the chapter on TPUs in Google's book "How to Scale Your Model"."""

from collections.abc import Sequence

import numpy as np

from bertjax.planning.chips import Chip

Coordinates = Sequence[Sequence[int]]
"""Each device's place in its slice"""

RING_LINKS = 2
_POD_SIDE = 16
_CUBE_SIDE = 4


def links_for(chip: Chip, coordinates: Coordinates, group: Sequence[int]) -> int:
    """The links over which each device of a group sends at once: two in a ring, and one in a line.

    A larger torus has more, which are not counted on.
    """
    sides = np.max(coordinates, axis=0) + 1
    spans = [np.unique(along) for along in np.array(coordinates)[list(group)].T]
    axes = zip(spans, sides, _wraps(chip, sides), strict=True)
    goes_round = any(wraps and len(span) == side for span, side, wraps in axes)
    # A ring can also be laid through a rectangle of neighbours, with no wraparound.
    is_rectangle = sum(len(span) > 1 and bool((np.diff(span) == 1).all()) for span in spans) > 1
    return RING_LINKS if goes_round or is_rectangle else 1


def _wraps(chip: Chip, sides: np.ndarray) -> list[bool]:
    """For each axis, whether a link joins its two ends."""
    if chip.name in ("v4", "v5p"):  # whose optical switches join only whole cubes
        return [bool((sides % _CUBE_SIDE == 0).all())] * len(sides)
    return [side == _POD_SIDE for side in sides]
