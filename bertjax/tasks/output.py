"""A task that learns nothing, and reads out one of the model's outputs."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bertjax.core.batch import Array, Batch
from bertjax.core.schema import Heads, Params
from bertjax.core.task import Featurizer, Readout, Record
from bertjax.data.sequences import Sequences
from bertjax.nn.outputs import Outputs
from bertjax.tasks.base import Task


@dataclass(frozen=True)
class Output(Task):
    """Reads out one field of `Outputs` as it is."""

    field: str
    heads: Heads = ()
    prompt: str = dataclasses.field(default="", compare=False)  # so that all prompts share one compiled program

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Sequences:
        return Sequences.encode(records, featurizer, prompts=[self.prompt])

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {}

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {self.field: getattr(outputs, self.field)}

    def decode(self, readout: Readout, dataset: Any, featurizer: Featurizer) -> Iterator[dict[str, Any]]:
        return ({self.field: values} for values in readout[self.field])
