"""A number for each text or pair of texts. A cross-encoder that reranks passages is such a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.batch import Array, Batch
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import POOLER, Head, Params
from bertjax.core.task import Featurizer, Readout, Record
from bertjax.data.sequences import Sequences
from bertjax.nn.outputs import Outputs
from bertjax.readers.records import read_scored
from bertjax.tasks import metrics, whole_texts
from bertjax.tasks.base import Task, made_up


@dataclass(frozen=True)
class Regress(Task):
    name: ClassVar[str] = "regress"
    labels: tuple[str, ...] = ("score",)
    """What the outputs are called. Only an imported model has more than one."""
    activation: Literal["none", "sigmoid", "tanh"] | None = None
    """What an imported cross-encoder declares to be applied to its output"""
    is_logit: bool = False
    """Its config had no `problem_type`, so that Transformers' pipeline and TEI apply a sigmoid"""

    @classmethod
    def for_run(cls, run: RunConfig, previous: Self) -> Self:
        return cls(previous.labels) if len(previous.labels) == 1 else cls()

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Sequences]:
        count = run.train.batch_size
        return cls(), made_up(count, featurizer, targets={"label": np.zeros(count, np.float32)})

    @property
    def heads(self) -> tuple[Head, ...]:
        return POOLER, Head("classifier", len(self.labels))

    def activated(self, logits: Any) -> Any:
        """The scores that NumPy's or JAX's logits stand for."""
        library = jnp if isinstance(logits, jnp.ndarray) else np
        if self.activation == "sigmoid":
            return library.exp(-library.logaddexp(0, -logits))
        return library.tanh(logits) if self.activation == "tanh" else logits

    def read(self, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
        return read_scored(files, data, labelled=labelled)

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Sequences:
        return whole_texts.encode(records, featurizer)

    def with_targets(self, dataset: Any) -> Sequences:
        return whole_texts.with_targets(dataset, self.targets(dataset.records))

    def targets(self, records: Sequence[Record]) -> dict[str, np.ndarray]:
        if len(self.labels) > 1:
            raise BertjaxError(f"the model gives {len(self.labels)} numbers a text, and a file gives one score")
        return {"label": np.array([record.label for record in records], np.float32)}

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {"label": (self.activated(outputs.logits[..., 0]) - batch.targets["label"]) ** 2}

    def metrics(self, readout: Readout, dataset: Sequences) -> dict[str, float]:
        predicted = self.of_records(self.activated(readout["logits"]), dataset)[:, 0]
        return metrics.correlation(predicted, whole_texts.labels_of(dataset))

    def decode(self, readout: Readout, dataset: Sequences, featurizer: Featurizer) -> Iterator[dict[str, Any]]:
        for scores in self.of_records(self.activated(readout["logits"]), dataset).tolist():
            yield {"score": scores[0]} if len(scores) == 1 else {"labels": list(self.labels), "scores": scores}

    def of_records(self, scores: np.ndarray, dataset: Sequences) -> np.ndarray:
        return whole_texts.mean_of_windows(scores, dataset)
