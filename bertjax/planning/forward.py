"""The forward pass that `predict` or `embed` would run for a config, timed."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.run_config import ComputeConfig, RunConfig
from bertjax.core.schema import Params
from bertjax.core.task import Record
from bertjax.data.corpus.prepare import is_prepared
from bertjax.data.sequences import Sequences
from bertjax.inference.predictor import Predictor
from bertjax.parallel.mesh import describe, first_device, grid_for
from bertjax.planning import timing, workload
from bertjax.planning.dry_run import why_not_own_data
from bertjax.tasks.base import Task, made_up
from bertjax.tasks.output import Output
from bertjax.training.start import Start, read_start, synthetic_start

_EMBEDDERS = ("pretrain", "embed", "faq")
_BY_TOKEN = ("tag", "span")
_MOST_RECORDS = 16384


class Forward(NamedTuple):
    start: Start
    task: Task
    params: Params
    texts: Sequences
    mesh: Mesh

    @classmethod
    def read(cls, run: RunConfig, mesh: Mesh) -> Self:
        run = dataclasses.replace(run, task=run.task or "pretrain")
        start, texts = _start_and_texts(run)
        params, task = start.initial_params(), start.task
        if task.name in _EMBEDDERS:
            task = Output.embedding(params)
        return cls(start, task, params, texts, mesh)

    def time(self, compute: ComputeConfig, steps: int, trace: Path | None = None) -> dict[str, Any]:
        """A step is as many real tokens as a call holds by default, so that all settings get the same work."""
        config, mesh = self.start.featurizer.config, self.mesh
        texts = _repeated(self.texts, steps * grid_for(mesh).sweep_tokens)
        predictor = Predictor.place(self.task, self.start.featurizer, self.params, compute, mesh)
        predictor.run(texts)  # compile and warm every shape
        with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
            began = time.perf_counter()
            predictor.run(texts)
            seconds = time.perf_counter() - began

        device, tokens = first_device(mesh), int(texts.lengths.sum())
        batches = texts.sweep(predictor.grid)
        longest_row = max(batch.token_ids.shape[1] for batch, _ in batches)
        return {
            "devices": describe(mesh),
            "kernels": predictor.forward_pass(longest_row).kernels(),
            "workload": {
                "verb": "embed" if isinstance(self.task, Output) else "predict",
                "layers": config.num_layers,
                "hidden": config.hidden_size,
                "sequences": len(texts.lengths),
                "tokens": tokens,
                "length": int(texts.lengths.max()),
            },
            "steps": steps,
            "step_ms": 1000 * seconds / steps,
            "tokens_per_second": tokens / seconds,
            "sequences_per_second": len(texts.lengths) / seconds,
            **timing.use_of(device, workload.forward_flops(config, texts.lengths) / seconds / mesh.size),
        }


def _start_and_texts(run: RunConfig) -> tuple[Start, Sequences]:
    is_tokenized = any(map(is_prepared, run.data.train))
    if obstacle := "data.train is tokenized already" if is_tokenized else why_not_own_data(run):
        notice(f"made-up text of the full length stands in for the data, as {obstacle}")
        start, data = synthetic_start(run)
        reads_tokens = start.task.name in _BY_TOKEN or getattr(data, "reads_tokens", False)
        return start, made_up(run.train.batch_size, start.featurizer, reads_tokens=reads_tokens)
    start = read_start(run)
    if not (records := list(itertools.islice(_records(start.task, run), _MOST_RECORDS))):
        raise BertjaxError(f"there are no texts in {', '.join(map(str, run.data.train))}")
    featurize = Sequences.encode if start.task.name in _EMBEDDERS else start.task.featurize
    return start, featurize(records, start.featurizer)


def _records(task: Task, run: RunConfig) -> Iterator[Record]:
    if task.name == "embed":  # whose records are several texts to compare
        return (Record(text, None, "data.train") for text in task.texts(run.data.train, run))
    return task.read(run.data.train, run.data, labelled=False)


def _repeated(texts: Sequences, tokens: int) -> Sequences:
    """A fair sample of at least so many tokens, going round as often as it takes."""
    order = np.random.default_rng(0).permutation(len(texts.lengths))
    order = np.tile(order, tokens // texts.lengths.sum() + 1)
    count = np.searchsorted(np.cumsum(texts.lengths[order]), tokens) + 1
    return dataclasses.replace(texts.take(order[:count]), owners=None, grouped=False, records=())
