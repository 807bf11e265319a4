"""`bertjax.Task`: what a fine-tuning task gets for free."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Array, Batch
from bertjax.core.data_config import DataConfig, Inputs, Parsed
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import FlaxHead, Heads, Params
from bertjax.core.task import Dataset, Featurizer, Readout, Record
from bertjax.data.sequences import Sequences
from bertjax.nn.outputs import Outputs
from bertjax.readers.records import read_records


@dataclass(frozen=True)
class Task(ABC):
    """What a model learns, and how it answers: a frozen dataclass, whose fields are saved with the model.

    A subclass needs a `name`, `heads`, `targets`, `losses` and `decode`. By default it reads a text or a pair, and a
    label as a string, and makes one sequence of each record. Its fields are also the config keys of `[name]`.

    Examples:
        >>> @dataclasses.dataclass(frozen=True)
        ... class CountWords(bertjax.Task):
        ...     name = "count_words"
        ...     heads = (bertjax.Head("pooler"), bertjax.Head("classifier", 1))
        ...     def targets(self, records):
        ...         return {"count": np.float32([len(record.text.split()) for record in records])}
        ...     def losses(self, outputs, batch, heads):
        ...         return {"count": (outputs.logits[..., 0] - batch.targets["count"]) ** 2}
        ...     def decode(self, readout, dataset, featurizer):
        ...         return [{"words": count} for count in readout["logits"][:, 0].tolist()]
    """

    name: ClassVar[str]

    @classmethod
    def for_run(cls, run: RunConfig, previous: Any) -> Self:
        """The task that `run` trains. `previous` is the checkpoint that it starts from, read as such a task."""
        return cls()

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Dataset]:
        """A task and made-up examples with the largest shapes that `run` allows, to plan or time it without data."""
        raise BertjaxError(f"the shapes of a {cls.name} run depend on its data; set data.train to a sample of it")

    @property
    @abstractmethod
    def heads(self) -> Heads:
        """Each a `Head` or a `FlaxHead`."""

    def read(self, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
        return read_records(files, data, labelled=labelled)

    def examples(self, files: Inputs, data: DataConfig) -> list[Record]:
        return list(each_example(self, files, data))

    def texts(self, files: Inputs, run: RunConfig) -> Iterator[str]:
        """The raw text, to train a vocabulary on."""
        return (text for record in _read(self, files, run.data, labelled=False) for text in strings_in(record.text))

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Sequences:
        return Sequences.encode(records, featurizer)

    def dataset(self, files: Inputs, run: RunConfig, featurizer: Featurizer) -> Dataset:
        """Examples with targets, to train or evaluate on."""
        return self.with_targets(self.featurize(self.examples(files, run.data), featurizer))

    def with_targets(self, dataset: Any) -> Sequences:
        return dataclasses.replace(dataset, targets=self.targets(dataset.records))

    def targets(self, records: Sequence[Record]) -> dict[str, np.ndarray]:
        """One entry a record, by the name of the loss. A task with other kinds overrides `with_targets`."""
        raise BertjaxError(f"{type(self).__name__} has nothing to learn from; define its targets(records) method")

    @abstractmethod
    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        """On the device: unreduced losses, each shaped like the batch's weights of the same name.

        `heads` has the heads' parameters, for those that compare sequences and so are the task's to apply.
        """

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        """On the device: what `metrics` or `decode` needs of each example."""
        own = {head.name: (outputs.head_outputs or {})[head.name] for head in self.heads if isinstance(head, FlaxHead)}
        return own if outputs.logits is None else own | {"logits": outputs.logits}

    def metrics(self, readout: Readout, dataset: Any) -> dict[str, float]:
        return {}

    @abstractmethod
    def decode(self, readout: Readout, dataset: Any, featurizer: Featurizer) -> Iterable[Mapping[str, Any]]:
        """The answer for each record that `featurize` made `dataset` from."""

    def with_top_k(self, count: int) -> "Task":
        """The task whose answers also list their best `count` alternatives, or all for 0."""
        raise BertjaxError(f"top_k is for classifiers and masked-LM models, and this is a model for {self.name}")


def each_example(task: Task, files: Inputs, data: DataConfig) -> Iterator[Record]:
    """One at a time, so that the files need not fit in memory."""
    record = None
    for record in _read(task, files, data, labelled=True):
        yield record
    if record is None:
        raise BertjaxError(f"there are no examples in {', '.join(map(str, files))}")


def _read(task: Task, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    if parsed := [one.items for one in files if isinstance(one, Parsed)]:
        return itertools.chain.from_iterable(parsed)
    return task.read(files, data, labelled=labelled)


def made_up(count: int, featurizer: Featurizer, group: int = 1, **fields: Any) -> Sequences:
    """Examples of `group` random sequences of the full length."""
    owners = np.arange(count).repeat(group)
    lengths = np.full(len(owners), featurizer.max_length)
    tokens = np.random.default_rng(0).integers(featurizer.config.vocab_size, size=lengths.sum(), dtype=np.int32)
    return Sequences(tokens, 0 * tokens, lengths, owners=owners, grouped=group > 1, packed=featurizer.pack, **fields)


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        yield from (text for part in value for text in strings_in(part))
