"""Offsets that a tool counted in another way, which shows in the mentions that it wrote beside them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.readers.cells import shown


class Range(NamedTuple):
    start: int
    end: int
    mention: str | None


_SIZES: tuple[Callable[[str], int], ...] = (
    lambda character: 1,
    lambda character: 1 + (character > "\uffff"),  # a browser counts UTF-16's units
    lambda character: len(character.encode()),
)


def in_characters(ranges: Sequence[Range], text: str) -> Sequence[Range]:
    """By the first way of counting under which every mention is in its place."""
    for counted in _countings(ranges, text):
        if all(_fits(one, text) for one in counted):
            return counted
    start, end, mention = next(one for one in ranges if not _fits(one, text))
    cause = f"the entity from {start} to {end} is {shown(text[start:end])}, and not its mention {shown(mention)}"
    raise BertjaxError(f"{cause}; correct the offsets")


def _countings(ranges: Sequence[Range], text: str) -> Iterator[Sequence[Range]]:
    yield ranges
    yield [one._replace(end=one.end + 1) for one in ranges]  # the end is the last character
    for size, joins_line_ends in itertools.product(_SIZES, (False, True)):
        sizes = (0 if joins_line_ends and text.startswith("\r\n", at) else size(one) for at, one in enumerate(text))
        places: dict[int, int] = {}
        for place, offset in enumerate(itertools.accumulate(sizes, initial=0)):
            places.setdefault(offset, place)
        if all(one.start in places and one.end in places for one in ranges):
            yield [one._replace(start=places[one.start], end=places[one.end]) for one in ranges]


def _fits(one: Range, text: str) -> bool:
    return one.mention is None or _unspaced(text[one.start : one.end]) == _unspaced(one.mention)


def _unspaced(mention: str) -> str:
    """Tools trim a mention, join its words by spaces, or spell out its line breaks."""
    return "".join(mention.replace("\\n", "").replace("\\r", "").split())
