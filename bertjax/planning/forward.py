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
from bertjax.tasks.base import Task, defines, synthetic_examples
from bertjax.tasks.output import Output
from bertjax.training.start import Start, read_start, synthetic_start

_MOST_RECORDS = 16384


class Forward(NamedTuple):
    """A model and tokenized texts, whose forward pass can be timed under any `[compute]` keys."""

    start: Start
    task: Task
    params: Params
    texts: Sequences
    mesh: Mesh

    @classmethod
    def read(cls, config: RunConfig, mesh: Mesh) -> Self:
        """Read the model and a sample of `data.train`, or make up texts where there is none to read."""
        config = dataclasses.replace(config, task=config.task or "pretrain")
        start, texts = _start_and_texts(config)
        params = start.initial_params()
        task = start.task
        if task.is_embedder:
            task = Output.embedding(params)
        return cls(start, task, params, texts, mesh)

    def time(self, compute: ComputeConfig, steps: int, trace: Path | None = None) -> dict[str, Any]:
        """Time some steps. Each has as many real tokens as a default call holds, whatever the settings."""
        architecture = self.start.featurizer.config
        mesh = self.mesh
        texts = _repeated(self.texts, steps * grid_for(mesh).eval_tokens)
        predictor = Predictor.place(self.task, self.start.featurizer, self.params, compute, mesh)
        predictor.run(texts)  # compile and warm every shape
        with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
            began = time.perf_counter()
            predictor.run(texts)
            seconds = time.perf_counter() - began

        tokens = int(texts.lengths.sum())
        flops = workload.forward_flops(architecture, texts.lengths)
        batches = texts.eval_batches(predictor.grid)
        longest_row = max(batch.token_ids.shape[1] for batch, _ in batches)
        return {
            "devices": describe(mesh),
            "kernels": predictor.forward_pass(longest_row).kernels(),
            "workload": {
                "verb": "embed" if isinstance(self.task, Output) else "predict",
                "layers": architecture.num_layers,
                "hidden": architecture.hidden_size,
                "sequences": len(texts.lengths),
                "tokens": tokens,
                "length": int(texts.lengths.max()),
            },
            "steps": steps,
            "step_ms": 1000 * seconds / steps,
            "tokens_per_second": tokens / seconds,
            "sequences_per_second": len(texts.lengths) / seconds,
            **timing.use_of(first_device(mesh), flops / seconds / mesh.size),
        }


def _start_and_texts(config: RunConfig) -> tuple[Start, Sequences]:
    is_tokenized = any(map(is_prepared, config.data.train))
    obstacle = "data.train is tokenized already" if is_tokenized else why_not_own_data(config)
    if obstacle:
        notice(f"made-up text of the full length stands in for the data, as {obstacle}")
        start, data = synthetic_start(config)
        reads_tokens = start.task.reads_out_tokens or getattr(data, "reads_tokens", False)
        return start, synthetic_examples(config.train.batch_size, start.featurizer, reads_tokens=reads_tokens)
    start = read_start(config)
    records = list(itertools.islice(_records(start.task, config), _MOST_RECORDS))
    if not records:
        raise BertjaxError(f"there are no texts in {', '.join(map(str, config.data.train))}")
    if start.task.is_embedder:
        return start, Sequences.encode(records, start.featurizer)
    return start, start.task.featurize(records, start.featurizer)


def _records(task: Task, config: RunConfig) -> Iterator[Record]:
    if task.is_embedder and defines(task, "compare"):  # each of its records is several texts
        return (Record(text, None, "data.train") for text in task.texts(config.data.train, config))
    return task.read(config.data.train, config.data, labelled=False)


def _repeated(texts: Sequences, tokens: int) -> Sequences:
    """Return a fair sample of at least so many tokens, going round as often as it takes."""
    order = np.random.default_rng(0).permutation(len(texts.lengths))
    order = np.tile(order, tokens // texts.lengths.sum() + 1)
    count = np.searchsorted(np.cumsum(texts.lengths[order]), tokens) + 1
    return dataclasses.replace(texts.take(order[:count]), owners=None, grouped=False, records=())
