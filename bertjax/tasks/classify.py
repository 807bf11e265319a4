"""One label for each text or pair of texts."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np

from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.errors import BertjaxError, some, suggest
from bertjax.core.notices import notice
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import POOLER, Head
from bertjax.core.task import Featurizer, Readout, Record, Task
from bertjax.data.records import read_records
from bertjax.data.sequences import Sequences
from bertjax.tasks import metrics
from bertjax.tasks.losses import cross_entropy


@dataclass(frozen=True)
class Classify:
    name: ClassVar[str] = "classify"
    labels: tuple[str, ...] = ()

    @classmethod
    def for_run(cls, run: RunConfig, previous: Task | None) -> Self:
        """The labels are the training data's, unless the checkpoint's classifier already knows them all."""
        found = {str(record.label) for record in _labelled(run.data.train, run)}
        if isinstance(previous, cls) and (found <= set(previous.labels) or found == previous._indices()):
            return previous
        if len(found) < 2:
            raise BertjaxError(f"a classifier needs two labels or more, and data.train has only {some(found)}")
        if all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in found):
            if any("." in label for label in found):
                notice(f"the labels look like scores, and each of the {len(found)} values becomes a class")
            return cls(tuple(sorted(sorted(found), key=float)))
        return cls(tuple(sorted(found)))

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Sequences]:
        count, length = run.train.batch_size, featurizer.max_length
        tokens = np.random.default_rng(0).integers(featurizer.config.vocab_size, size=count * length, dtype=np.int32)
        targets = {"label": np.arange(count, dtype=np.int32) % 2}
        return cls(("0", "1")), Sequences(tokens, 0 * tokens, np.full(count, length), targets, packed=featurizer.pack)

    @property
    def heads(self) -> tuple[Head, ...]:
        return POOLER, Head("classifier", len(self.labels))

    def texts(self, files: Sequence[str], run: RunConfig) -> Iterator[str]:
        for record in read_records(files, run.data, labelled=False):
            yield record.text if isinstance(record.text, str) else " ".join(record.text)

    def dataset(self, files: Sequence[str], run: RunConfig, featurizer: Featurizer) -> Sequences:
        records = _labelled(files, run)
        return dataclasses.replace(Sequences.encode(records, featurizer), targets={"label": self._classes(records)})

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> tuple[Sequences, np.ndarray]:
        return Sequences.encode(records, featurizer), np.ones(len(records), int)

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Array]:
        return {"label": cross_entropy(outputs.logits, batch.targets["label"])}

    def readout(self, outputs: Outputs, batch: Batch) -> dict[str, Array]:
        probabilities = jax.nn.softmax(outputs.logits)
        return {"predicted": probabilities.argmax(-1), "score": probabilities.max(-1), **batch.targets}

    def metrics(self, readout: Readout) -> dict[str, float]:
        return metrics.classification(readout["predicted"], readout["label"], len(self.labels))

    def decode(self, record: Record, readout: Readout, featurizer: Featurizer) -> dict[str, Any]:
        return {"label": self.labels[readout["predicted"][0]], "score": float(readout["score"][0])}

    def _indices(self) -> set[str]:
        return {str(index) for index in range(len(self.labels))}

    def _classes(self, records: Sequence[Record]) -> np.ndarray:
        """Labels are matched by name. Integers that match no name are class indices."""
        classes = {label: index for index, label in enumerate(self.labels)}
        found = {str(record.label) for record in records}
        if all(map(str.isdecimal, found)) and not any(label.lstrip("-").isdecimal() for label in self.labels):
            notice(f"the labels are numbers, so they are read as indices into {some(self.labels)}")
            classes = {label: int(label) for label in self._indices()}
        for record in records:
            if record.label not in classes:
                hint = suggest(str(record.label), self.labels)
                raise BertjaxError(f"{record.origin}: the label {record.label!r} was not seen in training; {hint}")
        return np.array([classes[str(record.label)] for record in records], np.int32)


def _labelled(files: Sequence[str], run: RunConfig) -> list[Record]:
    if records := list(read_records(files, run.data, labelled=True)):
        return records
    raise BertjaxError(f"there are no examples in {', '.join(files)}")
