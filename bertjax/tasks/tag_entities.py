"""Entities from tags, and tags from entities."""

import functools
import re
from collections.abc import Hashable, Iterator, Sequence, Set

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.readers.tag_records import Entity

OUTSIDE = "O"
UNTYPED = "entity"
"""The type of the tags B, I, E and S when they stand alone."""
_PLACES = {"L": "E", "M": "I", "U": "S", "W": "S"}
_SPELLINGS = (
    re.compile(r"(?P<place>[BIESLMUWbi])(?:[-_](?P<type>.+))?"),
    re.compile(r"(?P<type>.+)[-_](?P<place>[BIESM])"),
)


@functools.cache
def split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's place (B, I, E, S or O) and its type. BILOU and BMES become BIOES, and no prefix means I."""
    if tag in (OUTSIDE, "o", "0"):
        return OUTSIDE, ""
    for pattern in _SPELLINGS:
        if match := pattern.fullmatch(tag):
            place = match["place"].upper()
            return _PLACES.get(place, place), match["type"] or UNTYPED
    return "I", tag


def entities_in(tags: Sequence[str]) -> Iterator[Entity]:
    """Yield the entities, with offsets in words, by conlleval's lenient rules. Those read BIO, IOB1 and BIOES alike."""
    start = 0
    previous_place = OUTSIDE
    previous_type = ""
    for index, tag in enumerate([*tags, OUTSIDE]):
        place, entity_type = split_tag(tag)
        continues = place in "IE" and previous_place in "BI" and entity_type == previous_type
        if not continues:
            if previous_place != OUTSIDE:
                yield Entity(start, index, previous_type)
            start = index
        previous_place = place
        previous_type = entity_type


def tags_for(entities: Sequence[Entity], words: np.ndarray) -> list[str]:
    """Return BIO tags for words with these [start, end] characters. A word that an entity touches is part of it.

    A word has one tag, so of the entities that share one, only the longest stays.
    """
    tags = [OUTSIDE] * len(words)
    for start, end, label in sorted(entities, key=lambda entity: (entity.start - entity.end, entity.start)):
        first = np.searchsorted(words[:, 1], start, "right")
        stop = np.searchsorted(words[:, 0], end)
        if first >= stop:
            raise BertjaxError(f"the {label} entity at {start} to {end} holds no word")
        if set(tags[first:stop]) == {OUTSIDE}:
            tags[first:stop] = [f"B-{label}", *[f"I-{label}"] * (stop - first - 1)]
    return tags


def entity_scores(guesses: Set[Hashable], truths: Set[Hashable]) -> dict[str, float]:
    hits = len(guesses & truths)
    return {
        "f1": 2 * hits / max(len(guesses) + len(truths), 1),
        "precision": hits / max(len(guesses), 1),
        "recall": hits / max(len(truths), 1),
    }
