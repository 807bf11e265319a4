"""Metrics, answers and embeddings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertjax.base.notices import notice
from bertjax.core.batch import Array, Batch
from bertjax.core.schema import Heads, Params, heads_in
from bertjax.core.task import Dataset, Featurizer, Readout, Record
from bertjax.data.sequences import Sequences
from bertjax.inference.runner import Runner
from bertjax.nn.outputs import Outputs
from bertjax.tasks.base import Task

# What is packed together: enough for full rows and batches, and so little that memory does not grow with the input.
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 16384, 2**21


def evaluate(runner: Runner, params: Params, task: Task, dataset: Dataset) -> dict[str, float]:
    readout, losses = runner.sweep(params, task, dataset)
    parts = {f"{name}_loss": loss for name, loss in losses.items()} if len(losses) > 1 else {}
    examples = dataset.summary().get("examples", len(dataset))
    return {"examples": examples, "loss": sum(losses.values()), **parts, **task.metrics(readout, dataset)}


def predict(
    runner: Runner, params: Params, task: Task, records: Iterable[Record], featurizer: Featurizer
) -> Iterator[Mapping[str, Any]]:
    truncated = 0.0
    for chunk in _chunks(records):
        dataset = task.featurize(chunk, featurizer)
        truncated += dataset.summary().get("truncated", 0)
        yield from task.decode(runner.sweep(params, task, dataset).readout, dataset, featurizer)
    report_truncation(truncated, "texts", featurizer)


def embed(runner: Runner, params: Params, records: Iterable[Record], featurizer: Featurizer) -> Iterator[np.ndarray]:
    """Blocks of vectors, in the records' order."""
    embedder = Output("sentence_embedding", tuple(head for head in heads_in(params) if head.name == "projection"))
    return outputs(runner, params, embedder, records, featurizer)


@dataclass(frozen=True)
class Output(Task):
    """Reads out one field of `Outputs` as it is."""

    field: str
    heads: Heads = ()

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {}

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {self.field: getattr(outputs, self.field)}

    def decode(self, readout: Readout, dataset: Any, featurizer: Featurizer) -> Iterator[dict[str, Any]]:
        return ({self.field: values} for values in readout[self.field])


def outputs(
    runner: Runner, params: Params, output: Output, records: Iterable[Record], featurizer: Featurizer
) -> Iterator[np.ndarray]:
    truncated = 0
    for chunk in _chunks(records):
        sequences = Sequences.encode(chunk, featurizer)
        truncated += sequences.truncated
        yield runner.sweep(params, output, sequences).readout[output.field]
    report_truncation(truncated, "texts", featurizer)


def report_truncation(count: float, what: str, featurizer: Featurizer) -> None:
    if count:
        can_grow = featurizer.max_length < featurizer.config.max_positions
        remedy = "; raise data.max_length to keep more" if can_grow else ", the most that the model takes"
        notice(f"{count:.0f} {what} were cut to {featurizer.max_length} tokens{remedy}")


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, characters = [], 0
    for record in records:
        chunk.append(record)
        characters += len(str(record.text))
        if len(chunk) == _CHUNK_RECORDS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
