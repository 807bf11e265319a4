"""The teacher, and what its student starts with: its task, its tokenizer and its word vectors."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.data_config import DataConfig, Inputs, Listed, Parsed
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Params, widths
from bertjax.core.task import Record
from bertjax.inference.loading import load
from bertjax.inference.model import Model
from bertjax.readers.columns import MissingColumn
from bertjax.readers.records import read_records
from bertjax.tasks.base import Task
from bertjax.tasks.regress import Regress
from bertjax.tasks.rerank import Rerank

_TASKS = "classify", "multilabel", "regress", "rerank", "tag", "embed"


def load_teacher(run: RunConfig) -> Model | None:
    if run.distill.teacher is None:
        return None
    if run.task not in _TASKS:
        raise BertjaxError(f"distill.teacher works with the tasks {some(_TASKS, len(_TASKS))}, not {run.task!r}")
    if run.distill.copies and run.task in ("tag", "embed"):
        raise BertjaxError(f"distill.copies is not for task={run.task}; add unlabelled text to data.train instead")
    teacher = dataclasses.replace(load(run.distill.teacher), compute=run.compute)
    if run.task == "rerank" and isinstance(teacher.task, Regress):  # which is how a published reranker is read
        teacher = dataclasses.replace(teacher, task=Rerank(teacher.labels))
    has_head = run.task == "embed" or (teacher.task is not None and teacher.task.name == run.task)
    if not has_head or teacher.tokenizer is None:
        raise BertjaxError(f"{run.distill.teacher} cannot teach: it must have a tokenizer, and a head for {run.task}")
    if run.distill.match == "vectors" and (run.task != "embed" or is_reranker(teacher)):
        raise BertjaxError("distill.match=vectors needs task=embed, and an embedder as the teacher")
    return teacher


def is_reranker(teacher: Model) -> bool:
    return teacher.task is not None and widths(teacher.task.heads).get("classifier") in (1, 2)


def by_labels(task: Task, data: DataConfig) -> tuple[Inputs, Inputs]:
    """The entries of `data.train` that have labels, and those that have only texts."""
    labelled: list[str | Listed] = []
    unlabelled: list[str | Listed] = []
    for name in data.train:
        try:
            next(iter(task.read([name], data, labelled=True)), None)
            labelled.append(name)
        except MissingColumn as error:
            next(read_unlabelled(task, [name], data), None)  # or else it is the text's column that is missing
            if data.label and len(unlabelled) + 1 == len(data.train):  # no file has the column that was asked for
                raise
            notice(f"{name} is taken as unlabelled, so only the teacher speaks for it ({error})")
            unlabelled.append(name)
    return tuple(labelled), tuple(unlabelled)


def read_unlabelled(task: Task, files: Inputs, data: DataConfig) -> Iterator[Record]:
    if files and isinstance(files[0], Parsed):
        return (record for one in files for record in one.items)  # type: ignore[union-attr]
    if task.name != "embed":
        return iter(task.read(files, data, labelled=False))
    return (record._replace(text=(record.text,)) for record in read_records(files, data, labelled=False))


def with_tokenizer_of(teacher: Model, start: Checkpoint) -> Checkpoint:
    assert teacher.tokenizer is not None
    config = dataclasses.replace(start.config, vocab_size=teacher.tokenizer.vocab_size)
    return dataclasses.replace(start, config=config, tokenizer=teacher.tokenizer, max_length=teacher.max_length)


def inherited_words(start: Checkpoint, teacher: Model) -> Params:
    """The principal components of the teacher's word table, so that the student knows words its data lacks."""
    words = np.asarray(teacher.params["encoder"]["embeddings"]["words"], np.float64)[: start.config.vocab_size]
    width = start.config.table_width
    if start.tokenizer is not teacher.tokenizer or width > words.shape[1]:
        return {}
    words = words - words.mean(0)
    table = words @ np.linalg.eigh(words.T @ words).eigenvectors[:, ::-1][:, :width]
    # Well above the fresh position vectors that it is added to.
    table *= 5 * start.config.init_std / table.std()
    return {"encoder": {"embeddings": {"words": table.astype(np.float32)}}}
