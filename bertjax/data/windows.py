"""Texts of any length as overlapping windows, whose tokens know their characters in the original text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.task import Featurizer, Record
from bertjax.core.tokenizer import Text, characters
from bertjax.data.ragged import in_chunks
from bertjax.data.sequences import Sequences, model_types

_USUAL_OVERLAP = 128
_CHARACTERS_AT_ONCE = 1 << 18


class Passage(NamedTuple):
    """A text's tokens, and those that stand before and after them in every window, each as [tokens, (id, type)]."""

    before: np.ndarray
    body: np.ndarray
    after: np.ndarray
    spans: np.ndarray
    """The first and last character of each token of the body, as [tokens, 2]"""
    words: np.ndarray
    """For each token of the body, a number that changes where a word starts."""
    was_cut: bool


class Window(NamedTuple):
    tokens: slice
    """Where the window lies among all the data set's tokens."""
    body: slice
    """Where its body lies there, without the tokens around it."""
    part: slice
    """Which tokens of the passage's body those are."""


def tokenize(texts: Iterable[Text], featurizer: Featurizer) -> Iterator[Passage]:
    """Yield a passage for each text. A pair's body is its second text, and its first is cut at half a window."""
    for chunk in in_chunks(texts, characters, _CHARACTERS_AT_ONCE):
        for text, encoding in zip(chunk, featurizer.tokenizer.encode_whole(chunk), strict=True):
            is_pair = not isinstance(text, str)
            tokens = np.array([encoding.ids, encoding.type_ids], np.int32).T
            sides = np.array([-1 if side is None else side for side in encoding.sequence_ids])
            inside = np.flatnonzero(sides == is_pair)
            first = end = len(tokens) - 1  # an empty body lies before the last special token
            if inside.size:
                first = inside[0]
                end = inside[-1] + 1
            excess = np.flatnonzero(sides[:first] == 0)[featurizer.max_length // 2 :]
            spans = np.array(encoding.offsets[first:end], np.int32).reshape(-1, 2)
            words = np.array(encoding.word_ids[first:end], np.int32)
            before = np.delete(tokens[:first], excess, 0)
            yield Passage(before, tokens[first:end].copy(), tokens[end:].copy(), spans, words, bool(excess.size))


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Narrow a span past the white space that some tokenizers count into a token."""
    inner = text[start:end]
    start += len(inner) - len(inner.lstrip())
    return start, start + len(inner.strip())


@dataclass(frozen=True, eq=False)
class Windows(Sequences):
    passages: Sequence[Passage] = ()
    parts: Sequence[slice] = ()
    """For each window, the part of its passage's body."""

    @classmethod
    def cut(
        cls, records: Sequence[Record], passages: Sequence[Passage], featurizer: Featurizer, overlap: int | None
    ) -> Self:
        """Cut the passages so that every token of each body is in some window."""
        windows = []
        owners = []
        parts = []
        for owner, (record, passage) in enumerate(zip(records, passages, strict=True)):
            room = featurizer.max_length - len(passage.before) - len(passage.after)
            shared = min(_USUAL_OVERLAP, room // 2) if overlap is None else overlap
            if len(passage.body) > room <= shared:
                raise BertjaxError(
                    f"{record.origin}: a window has room for {max(room, 0)} tokens of the text, and windows overlap by "
                    f"{shared}; raise data.max_length or lower the task's overlap"
                )
            firsts = range(1)
            if len(passage.body) > room:
                firsts = range(0, len(passage.body) - shared, room - shared)
            for first in firsts:
                parts.append(slice(first, min(first + room, len(passage.body))))
                windows.append(np.concatenate([passage.before, passage.body[parts[-1]], passage.after]))
                owners.append(owner)
        token_ids, type_ids = np.concatenate(windows).T
        return cls(
            token_ids,
            model_types(type_ids, featurizer),
            np.array([len(window) for window in windows]),
            records=records,
            owners=np.array(owners),
            reads_tokens=True,
            truncated=sum(passage.was_cut for passage in passages),
            was_cut=np.array([passage.was_cut for passage in passages]),
            packed=featurizer.pack,
            passages=passages,
            parts=parts,
        )

    def windows_of(self, record: int) -> Iterator[Window]:
        before = len(self.passages[record].before)
        for index in range(*self.record_offsets[record : record + 2]):
            (start, end) = self.offsets[index : index + 2].tolist()
            part = self.parts[index]
            yield Window(slice(start, end), slice(start + before, start + before + part.stop - part.start), part)

    def best_places(self, record: int) -> np.ndarray:
        """Return for each token of the passage's body its copy that has the most context on its poorer side."""
        count = len(self.passages[record].body)
        places = np.zeros(count, np.int64)
        context = np.full(count, -1)
        for window in self.windows_of(record):
            positions = np.arange(window.part.stop - window.part.start)
            margins = np.minimum(positions, positions[::-1])
            is_better = margins > context[window.part]
            context[window.part][is_better] = margins[is_better]
            places[window.part][is_better] = window.body.start + positions[is_better]
        return places
