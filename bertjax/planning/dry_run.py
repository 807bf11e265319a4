"""A run's trainer and batches, for planning and timing. Made-up data stands in when the run's own is not at hand."""

from collections.abc import Callable
from typing import NamedTuple

from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.batch import Batch
from bertjax.core.run_config import RunConfig
from bertjax.core.task import Dataset
from bertjax.data.corpus.prepare import is_prepared, list_files, with_corpus_vocabulary
from bertjax.data.stream import first_steps
from bertjax.parallel.mesh import grid_for
from bertjax.training.build import Setup
from bertjax.training.trainer import Trainer

# Tokenizing more would take longer than the answer is worth.
_MOST_DATA_BYTES = 2**27
_STEPS_SAMPLED, _STEPS_SEARCHED = 200, 50_000


class DryRun(NamedTuple):
    setup: Setup
    trainer: Trainer
    batch_at: Callable[[int], Batch]
    steps: int | None
    """Of the whole run; None when that depends on data that was not read"""


def dry_run(run: RunConfig, mesh: Mesh) -> DryRun:
    if obstacle := why_not_own_data(run):
        notice(f"made-up text of the full length stands in for the data, as {obstacle}")
        return dry_run_on_made_up_data(run, mesh)
    setup = Setup.read(with_corpus_vocabulary(run))
    data = setup.training_data()
    return _dry_run_on(data, setup, setup.steps(data), mesh)


def dry_run_on_made_up_data(run: RunConfig, mesh: Mesh) -> DryRun:
    setup, data = Setup.stand_in(run)
    return _dry_run_on(data, setup, run.train.steps, mesh)


def _dry_run_on(data: Dataset, setup: Setup, steps: int | None, mesh: Mesh) -> DryRun:
    run = setup.run
    length_of_run = steps or 1000
    batch_at = data.stream(run.train.seed, run.train.batch_size, length_of_run, grid_for(mesh, run.train.accumulation))
    length = batch_at(0).token_ids.shape[1]
    return DryRun(setup, setup.trainer(length, length_of_run, mesh, batch_at=batch_at, data=data), batch_at, steps)


def sample_of(batch_at: Callable[[int], Batch], steps: int | None) -> list[Batch]:
    """The first batches and one of each later shape, with the largest last. That one decides whether the run fits."""
    count = max(min(_STEPS_SAMPLED, 2**22 // batch_at(0).token_ids.size), 1)
    chosen = {*range(count), *first_steps(batch_at, range(min(steps or 1, _STEPS_SEARCHED))).values()}
    return sorted(map(batch_at, chosen), key=lambda batch: (batch.token_ids.size, batch.token_ids.shape[1]))


def why_not_own_data(run: RunConfig) -> str | None:
    if not run.data.train:
        return "data.train is not set"
    try:
        raw = [name for name in run.data.train if isinstance(name, str) and not is_prepared(name)]
        size = sum(file.size for file in list_files(raw))
    except BertjaxError as error:
        return str(error)
    return f"data.train is larger than {_MOST_DATA_BYTES >> 20} MiB" if size > _MOST_DATA_BYTES else None
