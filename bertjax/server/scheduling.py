"""The shapes that the server compiles, and which waiting sequences go into the next batch."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.core.task import Grid
from bertjax.data.eval_batches import SHORTEST_ROW, slots_in
from bertjax.data.packing import Placement, Shape, pack
from bertjax.data.ragged import round_up

_WORTH_PADDING = 0.95  # a batch that would fill less of its rows leaves some sequences for the next


class Plan(NamedTuple):
    """The next batch."""

    picks: list[tuple[int, int]]
    """The request and the number of each sequence, in ascending order."""
    placement: Placement
    shape: Shape


def shapes_for(max_length: int, grid: Grid) -> list[Shape]:
    """Return the shapes to compile, ascending. Most texts are short, so the shortest rows come in more counts."""
    lengths = _ladder(round_up(SHORTEST_ROW, grid.length_multiple), round_up(max_length, grid.length_multiple), 2)
    shapes = []
    for length in lengths:
        most = round_up(max(grid.eval_tokens // length, 1), grid.row_multiple)
        step = 2 if length == lengths[0] else 4
        counts = _ladder(grid.row_multiple, most, step)
        shapes += [Shape(rows, length, slots_in(length)) for rows in counts]
    return shapes


def plan_batch(requests: Sequence[Mapping[int, int]], shapes: Sequence[Shape]) -> Plan:
    """Choose the next batch. Each request is its waiting sequences' lengths by their numbers, longest first.

    The first request sets the row length, and is always served. All share the room equally, by tokens.
    """
    longest = next(iter(requests[0].values()))
    length = next(shape.length for shape in shapes if shape.length >= longest)
    options = [shape for shape in shapes if shape.length == length]

    room = options[-1].rows * length
    offers = []
    by_request = [_offers(turn, waiting, length) for turn, waiting in enumerate(requests)]
    for _, turn, number, size in heapq.merge(*by_request):
        room -= size
        if room < 0:
            break
        offers.append((turn, number, size))
    turns, numbers, sizes = np.array(offers).T

    placement = pack(sizes, length, options[0].slots)
    well_filled = [shape for shape in options if _WORTH_PADDING * shape.rows <= placement.rows]
    shape = well_filled[-1] if well_filled else options[0]

    first_offers = np.unique(placement.row, return_index=True)[1]
    rows = first_offers.argsort().argsort()[placement.row]  # so that the rows that are left over have the latest offers
    order = np.lexsort((numbers, turns))
    kept = order[rows[order] < shape.rows]
    picks = list(zip(turns[kept].tolist(), numbers[kept].tolist(), strict=True))
    return Plan(picks, Placement(rows[kept], placement.slot[kept], placement.start[kept]), shape)


def _offers(turn: int, waiting: Mapping[int, int], length: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the sequences that fit a row. Each is led by the tokens that its request offered before it, to sort by."""
    before = 0
    for number, size in waiting.items():
        if size <= length:
            yield before, turn, number, size
            before += size


def _ladder(first: int, last: int, step: int) -> list[int]:
    """Return `first`, `first * step` and so on while they are below `last`, and then `last`."""
    rungs = []
    rung = first
    while rung < last:
        rungs.append(rung)
        rung *= step
    return [*rungs, last]
