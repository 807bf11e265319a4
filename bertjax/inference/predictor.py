"""Metrics, answers and embeddings."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.model_config import Pooling
from bertjax.core.notices import notice
from bertjax.core.schema import Head, Params
from bertjax.core.task import Dataset, Featurizer, Record, Task
from bertjax.data.ragged import offsets_of
from bertjax.data.sequences import Sequences
from bertjax.inference.runner import Runner
from bertjax.nn.pooling import pool, project

# Records packed together: enough for full rows and batches, few enough that memory does not grow with the input.
_CHUNK = 16384


def evaluate(runner: Runner, params: Params, task: Task, dataset: Dataset) -> dict[str, float]:
    readout, losses = runner.sweep(params, task, dataset)
    parts = {f"{name}_loss": loss for name, loss in losses.items()} if len(losses) > 1 else {}
    return {"examples": len(dataset), "loss": sum(losses.values()), **parts, **task.metrics(readout)}


def predict(
    runner: Runner, params: Params, task: Task, records: Iterable[Record], featurizer: Featurizer
) -> Iterator[Mapping[str, Any]]:
    truncated = 0.0
    for chunk in _chunks(records):
        dataset, counts = task.featurize(chunk, featurizer)
        truncated += dataset.summary().get("truncated", 0)
        readout = runner.sweep(params, task, dataset).readout
        for record, (first, end) in zip(chunk, itertools.pairwise(offsets_of(counts)), strict=True):
            yield task.decode(record, {name: values[first:end] for name, values in readout.items()}, featurizer)
    report_truncation(truncated, "texts", featurizer)


def embed(
    runner: Runner, params: Params, pooling: Pooling, records: Iterable[Record], featurizer: Featurizer
) -> Iterator[np.ndarray]:
    """Blocks of vectors, in the records' order."""
    truncated, projection = 0, params.get("heads", {}).get("projection")
    embedder = _Embedder(replace(pooling, normalize=False) if projection else pooling)
    for chunk in _chunks(records):
        sequences = Sequences.encode(chunk, featurizer)
        truncated += sequences.truncated
        vectors = runner.sweep(params, embedder, sequences).readout["vectors"]
        yield np.asarray(project(vectors, projection, pooling)) if projection else vectors
    report_truncation(truncated, "texts", featurizer)


def report_truncation(count: float, what: str, featurizer: Featurizer) -> None:
    if count:
        can_grow = featurizer.max_length < featurizer.config.max_positions
        remedy = "; raise data.max_length to keep more" if can_grow else ", the most that the model takes"
        notice(f"{count:.0f} {what} were cut to {featurizer.max_length} tokens{remedy}")


@dataclass(frozen=True)
class _Embedder:
    pooling: Pooling
    heads: tuple[Head, ...] = ()

    def losses(self, outputs: Outputs, batch: Batch) -> dict[str, Array]:
        return {}

    def readout(self, outputs: Outputs, batch: Batch) -> dict[str, Array]:
        return {"vectors": pool(outputs.last_hidden_state, batch, self.pooling)}


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(records)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        yield chunk
