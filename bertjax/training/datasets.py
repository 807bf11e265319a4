"""A run's examples, tokenized: those that it trains on, and those that it is scored on."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.base.notices import status
from bertjax.core.data_config import Inputs, Listed
from bertjax.core.task import Dataset, Featurizer, Record
from bertjax.data.prepared import Prepared
from bertjax.data.sequences import Sequences, report_truncation
from bertjax.tasks.base import Corpus
from bertjax.training import example_folders
from bertjax.training.reporting import summarize
from bertjax.training.start import Start


class HeldOut(NamedTuple):
    dataset: Dataset
    corpus: Corpus | None
    """What evaluation also searches, if the task does."""


def read_train_data(start: Start) -> Dataset:
    config = start.config
    sources = start.sources
    dataset: Dataset
    if sources.folders:
        example_folders.check_settings(sources.folders, tokenizing_settings(start))
        dataset = Prepared(sources.folders, config.data.pack, config.train.batch_by_source)
    else:
        dataset = tokenize(start, sources.train, sources.unlabelled)
        if config.train.batch_by_source:
            dataset = _with_source_numbers(dataset, sources.train)
    start.task.review(dataset, start.checkpoint, config)
    _report(dataset, "training", start.featurizer)
    return dataset


def read_held_out(start: Start, only: Sequence[Record] | None = None) -> HeldOut | None:
    """Read the run's held-out examples as `eval` would, or `only` these records of them."""
    config = start.config
    sources = start.sources
    if not sources.eval:
        return None
    files = sources.eval if only is None else [Listed(only, "the held-out examples", is_read=True)]
    featurizer = dataclasses.replace(start.featurizer, long_texts=config.data.long_texts or "windows")
    dataset = start.task.eval_dataset(files, sources.train, config, featurizer)
    _report(dataset, "evaluation", featurizer)
    if config.data.eval_share:
        corpus = start.task.eval_corpus(config.data.train, start.task.examples(files, config.data), config, featurizer)
    else:
        corpus = start.task.eval_corpus(config.data.eval, only, config, featurizer)
    return HeldOut(dataset, corpus)


def tokenize(start: Start, labelled: Inputs, unlabelled: Inputs) -> Dataset:
    """Return the examples to train on, with the teacher's answers if there is one."""
    if start.teacher:
        return start.teacher.dataset(start.task, labelled, unlabelled, start.config, start.featurizer)
    return start.task.dataset(labelled, start.config, start.featurizer)


def tokenizing_settings(start: Start) -> dict[str, Any]:
    teacher = start.teacher.model if start.teacher else None
    return example_folders.tokenizing_settings(start.config, start.task, start.featurizer, teacher)


def _with_source_numbers(dataset: Any, sources: Inputs) -> Sequences:
    """Give each example the number of its source. Unlabelled texts count as one more."""
    numbers: dict[str, int] = {}
    for number, source in enumerate(sources):
        assert isinstance(source, Listed)
        numbers |= {record.origin: number for record in source.items}
    of_records = np.array([numbers.get(record.origin, len(sources)) for record in dataset.records])
    examples_are_records = dataset.grouped or dataset.owners is None
    return dataclasses.replace(dataset, sources=of_records if examples_are_records else of_records[dataset.owners])


def _report(dataset: Dataset, role: str, featurizer: Featurizer) -> None:
    summary = dataset.summary()
    status(f"{role} data: {summarize(summary)}")
    report_truncation(summary.get("truncated", 0), f"{role} examples", featurizer)
