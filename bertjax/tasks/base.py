"""`bertjax.Task`: what a fine-tuning task gets for free."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Head, Params
from bertjax.core.task import Dataset, Featurizer, Readout, Record
from bertjax.data.records import read_records
from bertjax.data.sequences import Sequences


@dataclass(frozen=True)
class Task(ABC):
    """A frozen dataclass whose fields are saved with the model. `core.task.Task` says what each method is for.

    By default it reads a text or a pair, and a label as a string, and makes one sequence of each record.
    """

    name: ClassVar[str]

    @classmethod
    def for_run(cls, run: RunConfig, previous: Any) -> Self:
        return cls()

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Dataset]:
        raise BertjaxError(f"the shapes of a {cls.name} run depend on its data; set data.train to a sample of it")

    @property
    @abstractmethod
    def heads(self) -> tuple[Head, ...]: ...

    def read(self, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
        return read_records(files, data, labelled=labelled)

    def examples(self, files: Inputs, data: DataConfig) -> list[Record]:
        if records := list(self.read(files, data, labelled=True)):
            return records
        raise BertjaxError(f"there are no examples in {', '.join(map(str, files))}")

    def texts(self, files: Inputs, run: RunConfig) -> Iterator[str]:
        return (text for record in self.read(files, run.data, labelled=False) for text in _strings(record.text))

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Sequences:
        return Sequences.encode(records, featurizer)

    def dataset(self, files: Inputs, run: RunConfig, featurizer: Featurizer) -> Dataset:
        return self.with_targets(self.featurize(self.examples(files, run.data), featurizer))

    def with_targets(self, dataset: Any) -> Sequences:
        return dataclasses.replace(dataset, targets=self.targets(dataset.records))

    def targets(self, records: Sequence[Record]) -> dict[str, np.ndarray]:
        """One entry a record, by the name of the loss. A task with other kinds overrides `with_targets`."""
        raise BertjaxError(f"{type(self).__name__} has nothing to learn from; define its targets(records) method")

    @abstractmethod
    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]: ...

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {"logits": outputs.logits}

    def metrics(self, readout: Readout, dataset: Any) -> dict[str, float]:
        return {}

    @abstractmethod
    def decode(self, readout: Readout, dataset: Any, featurizer: Featurizer) -> Iterable[Mapping[str, Any]]: ...


def made_up(count: int, featurizer: Featurizer, group: int = 1, **fields: Any) -> Sequences:
    """Examples of `group` random sequences of the full length."""
    owners = np.arange(count).repeat(group)
    lengths = np.full(len(owners), featurizer.max_length)
    tokens = np.random.default_rng(0).integers(featurizer.config.vocab_size, size=lengths.sum(), dtype=np.int32)
    return Sequences(tokens, 0 * tokens, lengths, owners=owners, grouped=group > 1, packed=featurizer.pack, **fields)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        yield from (text for part in value for text in _strings(part))
