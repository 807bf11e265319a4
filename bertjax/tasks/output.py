"""A task that learns nothing, and reads out one of the model's outputs."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from bertjax.core.batch import Array, Batch
from bertjax.core.schema import Heads, Params, heads_in, widths
from bertjax.core.task import Featurizer, Readout, Record
from bertjax.data.sequences import Sequences
from bertjax.nn.outputs import Outputs
from bertjax.tasks.base import Task


@dataclass(frozen=True)
class Output(Task):
    """A task that reads out one field of `Outputs` as it is."""

    field: str
    heads: Heads = ()
    prompt: str = dataclasses.field(default="", compare=False)  # so that all prompts share one compiled program

    @classmethod
    def embedding(cls, params: Params, prompt: str = "") -> Self:
        """Read out each text's vector, through the projection if `params` have one. `prompt` goes before each text."""
        projection = tuple(head for head in heads_in(params) if head.name == "projection")
        return cls("sentence_embedding", projection, prompt)

    @classmethod
    def logits(cls, task: Task) -> Self:
        """Read out the logits of the task's heads."""
        return cls("logits", task.heads)

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Sequences:
        return Sequences.encode(records, featurizer, prompts=[self.prompt])

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {}

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {self.field: getattr(outputs, self.field)}

    def decode(self, readout: Readout, dataset: Any, featurizer: Featurizer) -> Iterator[dict[str, Any]]:
        return ({self.field: values} for values in readout[self.field])


def projection_width(params: Params) -> int:
    """Return the width of the projection head, or 0 if there is none."""
    return dict(heads_in(params)).get("projection", 0)


def is_cross_encoder(task: Task | None) -> bool:
    """Say whether the task's head can score a pair of texts: it has one output, or two classes."""
    return task is not None and widths(task.heads).get("classifier") in (1, 2)
