"""A tag for each word, and the entities that the tags spell."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from bertjax.base.errors import BertjaxError, about, some
from bertjax.base.notices import notice, notice_once
from bertjax.core.batch import Array, Batch
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Head, Params
from bertjax.core.task import Featurizer, Readout, Record
from bertjax.data.sequences import Sequences
from bertjax.data.windows import Passage, Windows, tokenize, trimmed
from bertjax.nn.outputs import Outputs
from bertjax.tasks import metrics
from bertjax.tasks.base import Task, each_example, made_up
from bertjax.tasks.config import TagConfig
from bertjax.tasks.labels import choose_labels, given_labels, match_labels, with_names
from bertjax.tasks.losses import cross_entropy
from bertjax.tasks.tag_entities import OUTSIDE, entities_in, entity_scores, split_tag, tags_for
from bertjax.tasks.tag_records import Entity, read_tagged
from bertjax.tasks.tag_schemes import Scheme, is_iob1
from bertjax.tasks.tag_words import align, first_tokens, is_inside_spaced_word, is_split_by_token


@dataclass(frozen=True, eq=False)
class TaggedWindows(Windows):
    entities: Sequence[set[Entity]] = ()
    """For each record, those that the data gave, by characters. Tags for words cannot spell every one."""


class Guess(NamedTuple):
    """What the model says of one record."""

    tags: list[str]
    scores: np.ndarray
    spans: np.ndarray
    """[words, 2], the characters of each word"""
    entities: dict[Entity, float]
    """By characters, each with its score"""


@dataclass(frozen=True)
class Tag(TagConfig, Task):
    name: ClassVar[str] = "tag"
    labels: tuple[str, ...] = ()

    @classmethod
    def for_run(cls, run: RunConfig, previous: Self) -> Self:
        found: set[str] = set()
        for record in each_example(cls(), run.data.train, run.data):
            for one in record.label:
                found |= {OUTSIDE, f"B-{one.label}", f"I-{one.label}"} if isinstance(one, Entity) else {one}
        labels = choose_labels(found, run.data, previous.labels)
        if len(labels) < 2:
            raise BertjaxError(f"a tagger needs two tags or more, and data.train has only {some(labels) or OUTSIDE}")
        return cls(**vars(run.tag), labels=labels)

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Sequences]:
        count = run.train.batch_size
        tags = {"tag": np.zeros(count * featurizer.max_length, np.int32)}
        return cls(labels=given_labels(run.data) or ("O", "B", "I")), made_up(count, featurizer, token_targets=tags)

    @property
    def heads(self) -> tuple[Head, ...]:
        return (Head("tagger", len(self.labels)),)

    def read(self, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
        return with_names(read_tagged(files, data, labelled=labelled), data)

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> TaggedWindows:
        if all(label.removeprefix("LABEL_").isdecimal() for label in self.labels):
            guess = "each is taken for a type of entity, but for a bare 0"
            notice_once(f"the tags {some(self.labels)} are mere numbers, so {guess}; name them in data.labels")
        passages = tokenize((record.text.text for record in records), featurizer)
        aligned = [align(one, record.text, featurizer.tokenizer) for one, record in zip(passages, records, strict=True)]
        return TaggedWindows.cut(records, aligned, featurizer, self.overlap)

    def with_targets(self, dataset: TaggedWindows) -> TaggedWindows:
        """The records' labels become their words' tags, by the model's names and in its scheme."""
        scheme = Scheme(self.labels)
        tagged = _with_word_tags(dataset)
        names = self._names_for(tagged, scheme)
        classes = {label: index for index, label in enumerate(self.labels)}

        records, entities = [], []
        targets = np.full(len(dataset.token_ids), -1, np.int32)
        for index, (record, passage) in enumerate(zip(tagged, dataset.passages, strict=True)):
            named = [names[tag] for tag in record.label]
            tags = scheme.respelled(named)
            records.append(record._replace(label=tags))
            entities.append(_given_entities(dataset.records[index], named, scheme))
            own = _token_targets(records[-1], passage, scheme, classes)
            for window in dataset.windows_of(index):
                targets[window.body] = own[window.part]
        if lacking := sorted({tag for record in records for tag in record.label} - classes.keys()):
            notice(f"the model lacks the tags {some(lacking)}, so they count in the scores but not in the loss")
        return dataclasses.replace(dataset, records=records, entities=entities, token_targets={"tag": targets})

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {"tag": cross_entropy(outputs.logits, batch.targets["tag"])}

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        probabilities = jax.nn.softmax(outputs.logits)
        return {"predicted": probabilities.argmax(-1), "score": probabilities.max(-1)}

    def metrics(self, readout: Readout, dataset: TaggedWindows) -> dict[str, float]:
        guesses = list(self.guesses(readout, dataset))
        predicted = [guess.tags for guess in guesses]
        actual = [record.label for record in dataset.records]
        if is_iob1(predicted):  # which a model's labels need not show
            actual = list(map(Scheme(self.labels, is_iob1=True).respelled, actual))
        found, given = (
            {(index, entity) for index, own in enumerate(side) for entity in own}
            for side in ([guess.entities for guess in guesses], dataset.entities)
        )
        return metrics.tagging(predicted, actual) | entity_scores(found, given)

    def decode(self, readout: Readout, dataset: Windows, featurizer: Featurizer) -> Iterator[dict[str, Any]]:
        for record, guess in zip(dataset.records, self.guesses(readout, dataset), strict=True):
            text = record.text.text
            entities = [
                {"text": text[start:end], "label": label, "start": start, "end": end, "score": score}
                for (start, end, label), score in guess.entities.items()
            ]
            words = [text[start:end] for start, end in guess.spans.tolist()]
            yield {"entities": entities, "words": words, "tags": guess.tags}

    def guesses(self, readout: Readout, dataset: Windows) -> Iterator[Guess]:
        for index, (record, passage) in enumerate(zip(dataset.records, dataset.passages, strict=True)):
            firsts = first_tokens(passage)
            at = dataset.best_places(index)[firsts]
            tags = [self.labels[tag] for tag in readout["predicted"][at]]
            scores = readout["score"][at]
            spans = passage.spans[firsts]
            entities = {
                Entity(int(spans[first, 0]), int(spans[stop - 1, 1]), label): float(scores[first:stop].mean())
                for first, stop, label in _joined_entities(tags, spans, record.text.text)
            }
            yield Guess(tags, scores, spans, entities)

    def _names_for(self, records: Sequence[Record], scheme: Scheme) -> dict[str, str]:
        """What the model calls each of the data's tags. One of another scheme gets the model's name for its type."""
        origins = {tag: record.origin for record in reversed(records) for tag in record.label}
        foreign = {tag: name for tag in origins if tag not in self.labels and (name := scheme.name_for(tag))}
        classes = match_labels(self.labels, (pair for pair in origins.items() if pair[0] not in foreign))
        return {tag: self.labels[index] for tag, index in classes.items()} | foreign


def _joined_entities(tags: Sequence[str], spans: np.ndarray, text: str) -> list[Entity]:
    """With offsets in words. A model that learnt from whole words may open an entity again at each of its tokens."""
    entities: list[Entity] = []
    for first, stop, label in entities_in(tags):
        start = int(spans[first, 0])
        touches = entities and entities[-1][1:] == (first, label) and spans[first - 1, 1] == start
        if touches and (split_tag(tags[first])[0] == "I" or is_inside_spaced_word(text, start)):
            entities[-1] = entities[-1]._replace(end=stop)
        else:
            entities.append(Entity(first, stop, label))
    return entities


def _given_entities(record: Record, tags: Sequence[str], scheme: Scheme) -> set[Entity]:
    text, spans = record.text
    if spans is None:
        return {Entity(*trimmed(text, start, end), scheme.type_for(label)) for start, end, label in record.label}
    return {Entity(spans[first][0], spans[stop - 1][1], label) for first, stop, label in entities_in(tags)}


def _token_targets(record: Record, passage: Passage, scheme: Scheme, classes: dict[str, int]) -> np.ndarray:
    """A word's first token learns its tag. Its later ones learn too, if they would be words in a text not split."""
    targets = np.full(len(passage.body), -1)
    text, spans = record.text
    if spans and is_split_by_token(text):
        later = [
            classes.get(scheme.continuing(tag), -1) if is_split_by_token(text[start:end]) else -1
            for tag, (start, end) in zip(record.label, spans, strict=True)
        ]
        targets = np.array([*later, -1])[passage.words]
    targets[first_tokens(passage)] = [classes.get(tag, -1) for tag in record.label]
    return targets


def _with_word_tags(dataset: Windows) -> list[Record]:
    records, widened, dropped = [], [], []
    for record, passage in zip(dataset.records, dataset.passages, strict=True):
        if record.text.spans is None:
            words = passage.spans[first_tokens(passage)]
            edges = set(words.ravel().tolist())
            given = (trimmed(record.text.text, one.start, one.end) for one in record.label)
            widened += [record.origin for span in given if not edges.issuperset(span)]
            with about(record.origin):
                tags = tags_for(record.label, words)
            dropped += [record.origin] * (len(set(record.label)) - sum(tag.startswith("B-") for tag in tags))
            record = record._replace(label=tags)
        records.append(record)
    if widened:
        problem = f"{len(widened)} entities do not meet the edges of their words, the first at {widened[0]}"
        notice(f"{problem}; the model tags whole words, so they count as missed")
    if dropped:
        problem = f"left out {len(dropped)} entities that share a word with a longer one, the first at {dropped[0]}"
        notice(f"{problem}; a word has one tag, so the scores count one of the two as missed")
    return records
