"""What a teacher gives its student: a task, a tokenizer, word vectors and logits."""

import dataclasses
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import status
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Params
from bertjax.core.task import Featurizer
from bertjax.data.sequences import Sequences
from bertjax.inference.model import Model, load
from bertjax.tasks.distill import DISTANCES, Lessons, perturbed


def load_teacher(run: RunConfig) -> Model | None:
    if run.distill.teacher is None:
        return None
    if run.task not in DISTANCES:
        raise BertjaxError(f"distill.teacher works with the tasks {some(DISTANCES)}, not {run.task!r}")
    teacher = dataclasses.replace(load(run.distill.teacher), compute=run.compute)
    if teacher.task is None or teacher.task.name != run.task or teacher.tokenizer is None:
        raise BertjaxError(f"{run.distill.teacher} cannot teach: it must have a tokenizer, and a head for {run.task}")
    return teacher


def with_tokenizer_of(teacher: Model, start: Checkpoint) -> Checkpoint:
    assert teacher.tokenizer is not None
    config = dataclasses.replace(start.config, vocab_size=teacher.tokenizer.vocab_size)
    return dataclasses.replace(start, config=config, tokenizer=teacher.tokenizer, max_length=teacher.max_length)


def inherited_words(start: Checkpoint, teacher: Model) -> Params:
    """The principal components of the teacher's word table, so that the student knows words its data lacks."""
    words = np.asarray(teacher.params["encoder"]["embeddings"]["words"], np.float64)[: start.config.vocab_size]
    width = start.config.hidden_size
    if start.tokenizer is not teacher.tokenizer or width > words.shape[1]:
        return {}
    words = words - words.mean(0)
    table = words @ np.linalg.eigh(words.T @ words).eigenvectors[:, ::-1][:, :width]
    # Well above the fresh position vectors that it is added to.
    table *= 5 * start.config.init_std / table.std()
    return {"encoder": {"embeddings": {"words": table.astype(np.float32)}}}


def lessons(task: Any, teacher: Model, run: RunConfig, featurizer: Featurizer) -> Lessons:
    """The examples and their perturbed copies, with the teacher's logits. A copy's own label has no weight."""
    originals = task.examples(run.data.train, run.data)
    records = originals + perturbed(originals, run.distill.copies, run.train.seed)
    dataset: Sequences = task.with_targets(task.featurize(records, featurizer))
    status(f"the teacher is labelling {len(records):,} examples")
    targets = {**dataset.targets, "teacher": teacher._logits(records)}
    fields: dict[str, Any] = {field.name: getattr(dataset, field.name) for field in dataclasses.fields(dataset)}
    fields |= {"targets": targets, "weights": {"label": np.arange(len(records)) < len(originals)}}
    return Lessons(**fields)
