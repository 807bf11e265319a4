"""Metrics, answers and embeddings."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError, about
from bertjax.base.notices import notice
from bertjax.base.prefetch import map_ahead
from bertjax.core import prompts
from bertjax.core.schema import Params, heads_in
from bertjax.core.task import Dataset, Featurizer, Readout, Record
from bertjax.data.sequences import Sequences, report_truncation
from bertjax.inference.runner import Runner
from bertjax.readers.rows import Skipped, with_skipped
from bertjax.tasks.base import Task
from bertjax.tasks.output import Output

# What is packed together: enough for full rows and batches, and so little that memory does not grow with the input.
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 16384, 2**21
_Chunk = list[Record | Skipped]


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    readout: Readout


def evaluate(runner: Runner, params: Params, task: Task, dataset: Dataset) -> Evaluation:
    readout, losses = runner.sweep(params, task, dataset)
    parts = {f"{name}_loss": loss for name, loss in losses.items()} if len(losses) > 1 else {}
    totals = {"examples": dataset.summary().get("examples", len(dataset)), "loss": sum(losses.values())}
    return Evaluation(totals | parts | task.metrics(readout, dataset), readout)


def predict(
    runner: Runner,
    params: Params,
    task: Task,
    records: Iterable[Record],
    featurizer: Featurizer,
    skip_bad_rows: bool = False,
) -> Iterator[Mapping[str, Any]]:
    """One answer for every row. That of a skipped row has only an `error`."""

    def featurize(chunk: _Chunk) -> tuple[_Chunk, Sequences | None]:
        try:
            return chunk, _featurize(task, chunk, featurizer)
        except BertjaxError:
            if not skip_bad_rows:
                raise
        chunk = [_tried(task, row, featurizer) for row in chunk]
        return chunk, _featurize(task, chunk, featurizer)

    truncated = 0.0
    for chunk, dataset in map_ahead(featurize, _chunks(records)):
        found: Iterator[Mapping[str, Any]] = iter(())
        if dataset is not None:
            truncated += dataset.summary().get("truncated", 0)
            found = answers(task, runner.sweep(params, task, dataset).readout, dataset, featurizer)
        for row in chunk:
            yield from [row._asdict()] if isinstance(row, Skipped) else itertools.islice(found, 1)
        yield from found
    report_truncation(truncated, "texts", featurizer)


def answers(task: Task, readout: Readout, dataset: Sequences, featurizer: Featurizer) -> Iterator[Mapping[str, Any]]:
    """The task's answers. One for an input that was cut says so."""
    cut = set() if dataset.was_cut is None else set(np.flatnonzero(dataset.was_cut).tolist())
    for index, answer in enumerate(task.decode(readout, dataset, featurizer)):
        yield {**answer, "truncated": True} if index in cut else answer


def _featurize(task: Task, rows: Iterable[Record | Skipped], featurizer: Featurizer) -> Sequences | None:
    records = [row for row in rows if not isinstance(row, Skipped)]
    return task.featurize(records, featurizer) if records else None


def _tried(task: Task, row: Record | Skipped, featurizer: Featurizer) -> Record | Skipped:
    if not isinstance(row, Skipped):
        try:
            with about(row.origin):
                task.featurize([row], featurizer)
        except BertjaxError as error:
            return Skipped(str(error))
    return row


def embed(
    runner: Runner, params: Params, records: Iterable[Record], featurizer: Featurizer, prompt: str | None = None
) -> Iterator[np.ndarray]:
    """Blocks of vectors, in the rows' order. That of a skipped row is all NaN."""
    heads = tuple(head for head in heads_in(params) if head.name == "projection")
    embedder = Output("sentence_embedding", heads, prompts.text_of(featurizer.pooling, prompt))
    return outputs(runner, params, embedder, records, featurizer)


def outputs(
    runner: Runner, params: Params, output: Output, records: Iterable[Record], featurizer: Featurizer
) -> Iterator[np.ndarray]:
    def featurize(chunk: _Chunk) -> tuple[np.ndarray, Sequences]:
        good = [row for row in chunk if not isinstance(row, Skipped)]
        sequences = output.featurize(good or [Record("", None, "")], featurizer)  # which at least gives the width
        return np.array([not isinstance(row, Skipped) for row in chunk]), sequences

    truncated = skipped = 0
    for is_good, sequences in map_ahead(featurize, _chunks(records)):
        truncated, skipped = truncated + sequences.truncated, skipped + int((~is_good).sum())
        values = runner.sweep(params, output, sequences).readout[output.field]
        if not is_good.all():
            values, found = np.full((len(is_good), *values.shape[1:]), np.nan, values.dtype), values
            values[is_good] = found
        yield values
    if skipped:
        notice(f"the {skipped} skipped rows keep their places, as vectors of NaN")
    report_truncation(truncated, "texts", featurizer)


def _chunks(records: Iterable[Record]) -> Iterator[_Chunk]:
    chunk, characters = [], 0
    for row in with_skipped(records):
        chunk.append(row)
        characters += len(str(row[0]))
        if len(chunk) == _CHUNK_RECORDS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
