"""Tags of any scheme (IOB1, IOB2, BIOES, BILOU, BMES or IO), spelled as one model spells them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from bertjax.tasks.labels import folded
from bertjax.tasks.tag_entities import OUTSIDE, UNTYPED, entities_in, split_tag

# For each place in an entity, what stands for it in schemes that lack it, best first.
_STAND_INS = {"B": "BI", "I": "I", "E": "EI", "S": "SBI"}
_IOB1_SHARE = 0.9


class Scheme:
    """The way in which these labels spell entities. Those that spell none, such as parts of speech, stay."""

    def __init__(self, labels: Sequence[str], *, is_iob1: bool = False) -> None:
        self._labels: dict[str, dict[str, str]] = {}  # by type, and then by place
        for label in labels:
            place, kind = split_tag(label)
            if place != OUTSIDE:
                self._labels.setdefault(kind, {}).setdefault(place, label)
        self._by_folded = {folded(kind): kind for kind in self._labels}
        self._outside = next((label for label in labels if split_tag(label)[0] == OUTSIDE), None)

        prefixed = {kind: own for kind, own in self._labels.items() if own != {"I": kind}}
        if len(prefixed) < len(self._labels):  # beside NN and VV, a lone B or M is a part of speech too
            prefixed.pop(UNTYPED, None)
        self._respelled_types = {kind for kind, own in prefixed.items() if "B" in own and len(own) > 1}
        # IOB1 has a B only where two entities of a type touch, so its data usually leaves some type without one.
        places = {"".join(sorted(own)) for own in prefixed.values()}
        self._is_iob1 = is_iob1 or places == {"I", "BI"}

    def type_for(self, name: str) -> str:
        return name if name in self._labels else self._by_folded.get(folded(name), name)

    def name_for(self, tag: str) -> str | None:
        """The tag with the model's spelling of its type, if it has that type. A number is left to be an index."""
        place, kind = split_tag(tag)
        if tag.isdecimal():
            return None
        if place == OUTSIDE:
            return self._outside
        if (kind := self.type_for(kind)) not in self._labels:
            return None
        return self._labels[kind].get(place, f"{place}-{kind}")

    def respelled(self, tags: Sequence[str]) -> list[str]:
        """Tags for the same entities. Where the model has no label for a word's place, the word keeps its tag."""
        spelled = list(tags)
        previous = None
        for first, stop, kind in entities_in(tags):
            own = self._labels.get(kind, {})
            places = ["S"] if stop - first == 1 else ["B", *"I" * (stop - first - 2), "E"]
            if self._is_iob1 and previous != (first, kind):
                places[0] = "I"
            for at, place in enumerate(places, first):
                given = split_tag(tags[at])[0]
                if kind in self._respelled_types or given not in own:
                    best = next((one for one in _STAND_INS[place] if one in own), given)
                    spelled[at] = tags[at] if best == given else own[best]
            previous = stop, kind
        return spelled

    def continuing(self, tag: str) -> str:
        """The tag for a later token of a word that has this one."""
        return self._labels.get(split_tag(tag)[1], {}).get("I", tag)


def is_iob1(sentences: Iterable[Sequence[str]]) -> bool:
    """Whether nearly all of the entities that follow no other of their type open with an I."""
    openings = Counter(
        place
        for tags in sentences
        for (_, before), (place, kind) in itertools.pairwise(map(split_tag, [OUTSIDE, *tags]))
        if place != OUTSIDE and kind != before
    )
    return openings["I"] > _IOB1_SHARE * openings.total()
