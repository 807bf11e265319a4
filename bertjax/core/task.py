"""What the loop and the predictor need from a task and its data. They know no task by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Head, Params
from bertjax.core.tokenizer import Tokenizer

Readout = dict[str, np.ndarray]


class Record(NamedTuple):
    """One input, and where it came from, for error messages."""

    text: Any
    """A text or a pair of texts, unless the task reads something richer"""
    label: Any
    """None where labels were not asked for"""
    origin: str


@dataclass(frozen=True)
class Featurizer:
    """What turns a task's text into ids that a model can take."""

    tokenizer: Tokenizer
    config: ModelConfig
    max_length: int
    pack: bool = True


class Grid(NamedTuple):
    """The batch shapes that suit the devices."""

    row_multiple: int = 1
    length_multiple: int = 1
    sweep_tokens: int = 2048
    """Tokens in a batch where no batch size is given: evaluation and prediction"""
    microbatches: int = 1
    """Equal pieces that each device splits its rows into; a factor of `row_multiple`"""
    hosts: int = 1
    host: int = 0

    def own_rows(self, rows: int) -> range:
        """The rows that this host builds, of a batch with so many over all hosts."""
        return range(rows // self.hosts * self.host, rows // self.hosts * (self.host + 1))


class Dataset(Protocol):
    def __len__(self) -> int:
        """How many examples there are: the things that `batch_size` counts."""

    def summary(self) -> dict[str, float]:
        """Counts to report, among them `truncated` if any example can be."""

    def fingerprint(self) -> str:
        """Changes whenever the examples do."""

    def steps_in(self, epochs: float, batch_size: int) -> int: ...

    def stream(self, seed: int, batch_size: int, steps: int, grid: Grid) -> Callable[[int], Batch]:
        """This host's rows of the training batch at each step, as a pure function."""

    def sweep(self, grid: Grid) -> Iterator[tuple[Batch, np.ndarray]]:
        """Everything once, as this host's rows of each batch.

        Beside them, for each row, slot or token (whichever the task reads out), its place in the readout, or -1.
        """


class Task(Protocol):
    """A frozen dataclass whose fields are saved with the model."""

    name: ClassVar[str]

    def __hash__(self) -> int: ...

    @classmethod
    def for_run(cls, run: RunConfig, previous: Any) -> Self:
        """The task that `run` trains. `previous` is the checkpoint that it starts from, read as such a task."""

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Dataset]:
        """A task and made-up examples with the largest shapes that `run` allows, to plan or time it without data."""

    @property
    def heads(self) -> tuple[Head, ...]: ...

    def read(self, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]: ...

    def texts(self, files: Inputs, run: RunConfig) -> Iterator[str]:
        """The raw text, to train a vocabulary on."""

    def dataset(self, files: Inputs, run: RunConfig, featurizer: Featurizer) -> Dataset:
        """Examples with targets, to train or evaluate on."""

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Dataset:
        """Examples to predict on, in order."""

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        """On the device: unreduced losses, each shaped like the batch's weights of the same name.

        `heads` has the heads' parameters, for those that compare sequences and so are the task's to apply.
        """

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        """On the device: what `metrics` or `decode` needs of each example."""

    def metrics(self, readout: Readout, dataset: Any) -> dict[str, float]: ...

    def decode(self, readout: Readout, dataset: Any, featurizer: Featurizer) -> Iterable[Mapping[str, Any]]:
        """The answer for each record that `featurize` made `dataset` from."""
