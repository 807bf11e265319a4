"""What the loop and the predictor need from a task and its data. They know no task by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Head
from bertjax.core.tokenizer import Text, Tokenizer

Readout = dict[str, np.ndarray]


class Record(NamedTuple):
    """One input, and where it came from, for error messages."""

    text: Text
    label: str | None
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


class Dataset(Protocol):
    def __len__(self) -> int:
        """How many examples there are: the things that `batch_size` counts."""

    def summary(self) -> dict[str, float]:
        """Counts to report, among them `truncated` if any example can be."""

    def fingerprint(self) -> str:
        """Changes whenever the examples do."""

    def steps_in(self, epochs: float, batch_size: int) -> int: ...

    def stream(self, seed: int, batch_size: int, steps: int, grid: Grid) -> Callable[[int], Batch]:
        """The training batch at each step, as a pure function."""

    def sweep(self, grid: Grid) -> Iterator[tuple[Batch, np.ndarray]]:
        """Every example once. Beside each batch, the example in each slot (or row), and -1 where there is none."""


class Task(Protocol):
    """A frozen dataclass whose fields are saved with the model."""

    name: ClassVar[str]

    def __hash__(self) -> int: ...

    @classmethod
    def for_run(cls, run: RunConfig, previous: "Task | None") -> Self:
        """The task that `run` trains. `previous` is the task of the checkpoint that it starts from."""

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Dataset]:
        """A task and made-up examples with the largest shapes that `run` allows, to plan or time it without data."""

    @property
    def heads(self) -> tuple[Head, ...]: ...

    def texts(self, files: Sequence[str], run: RunConfig) -> Iterator[str]:
        """The raw text, to train a vocabulary on."""

    def dataset(self, files: Sequence[str], run: RunConfig, featurizer: Featurizer) -> Dataset:
        """Examples with targets, to train or evaluate on."""

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> tuple[Dataset, np.ndarray]:
        """Examples to predict on, in order, and how many each record gave."""

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Array]:
        """On the device: unreduced losses, each shaped like the batch's weights of the same name."""

    def readout(self, outputs: Outputs, batch: Batch) -> dict[str, Array]:
        """On the device: what `metrics` or `decode` needs of each example."""

    def metrics(self, readout: Readout) -> dict[str, float]: ...

    def decode(self, record: Record, readout: Readout, featurizer: Featurizer) -> Mapping[str, Any]:
        """The answer for one record, from the readout of its examples."""
