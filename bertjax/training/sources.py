"""Where a run's examples come from: files, prepared folders, or the two sides of a split."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from bertjax.base.errors import BertjaxError
from bertjax.core import registry
from bertjax.core.data_config import Inputs, Listed
from bertjax.core.run_config import RunConfig
from bertjax.data.example_shards import ExampleFolder
from bertjax.tasks.base import Task
from bertjax.training import splitting


@dataclass(frozen=True)
class Sources:
    train: Inputs = ()
    """The labelled entries of `data.train`, less what is held out."""
    eval: Inputs = ()
    unlabelled: Inputs = ()
    """The entries of `data.train` that only a teacher speaks for."""
    folders: tuple[ExampleFolder, ...] = ()
    """The entries of `data.train`, if they are prepared examples."""


def check_data_keys(config: RunConfig, task: Task) -> None:
    """Refuse the `[data]` keys that training, or this task, cannot honour."""
    data = config.data
    if not data.train:
        raise BertjaxError("data.train is not set; give the file to train on")
    for key in "train", "corpus", "queries":
        if any(name == "-" or Path(name).is_fifo() for name in map(str, getattr(data, key))):
            raise BertjaxError(f"data.{key} cannot be a pipe: training reads it more than once")
    if (data.corpus or data.queries) and not task.searches_corpus:
        searching = " or ".join(f"task={name}" for name in registry.TASKS if registry.find_task(name).searches_corpus)
        raise BertjaxError(f"data.corpus and data.queries are for {searching}; task={task.name} reads only data.train")
    if data.eval_share and task.reads_running_text:
        raise BertjaxError(f"data.eval_share splits examples, and task={task.name} reads running text; set data.eval")
    if config.train.batch_by_source and task.draws_own_batches:
        raise BertjaxError(f"train.batch_by_source is not for task={task.name}, which draws its batches in its own way")


def with_split(sources: Sources, task: Task, config: RunConfig) -> Sources:
    """Read the training files where records must be held out, or traced to their source."""
    share = config.data.eval_share
    if sources.folders or not (share or config.train.batch_by_source):
        return sources
    by_source = [task.examples([source], config.data) for source in sources.train]
    if share:
        by_source, held_out = splitting.hold_out(task, by_source, share, config.train.seed)
        sources = dataclasses.replace(
            sources, eval=(Listed(held_out, "the held-out share of data.train", is_read=True),)
        )
    train = [
        Listed(records, str(source), is_read=True) for source, records in zip(sources.train, by_source, strict=True)
    ]
    return dataclasses.replace(sources, train=tuple(train))
