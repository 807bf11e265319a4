"""Repeating a finished run on parts of its data, so that a task can measure it on examples that it has not seen."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import optax
from jax.sharding import Mesh

from bertjax.base.notices import progress_bar, quiet
from bertjax.core.task import Dataset, Readout
from bertjax.inference.runner import Runner
from bertjax.parallel import cpu, preemption
from bertjax.parallel.mesh import grid_for
from bertjax.tasks.base import Task
from bertjax.tasks.stored import restore_task
from bertjax.training.build import Setup
from bertjax.training.loop import feed
from bertjax.training.trainer import Trainer

Rehearse = Callable[[Dataset, Dataset], Readout]
"""Trains from the run's start on the first data set, and gives that model's readout of the second"""


@runtime_checkable
class Rehearsing(Protocol):
    def rehearsed(self, previous: Any, data: Any, rehearse: Rehearse) -> Task:
        """The task to save, after training on `data`. `previous` is that of the model that the run started from."""


def rehearsed(
    setup: Setup,
    data: Dataset,
    trainer: Trainer,
    optimizer: optax.GradientTransformation | None,
    figures: Mapping[str, Any],
) -> Setup:
    """With what its task learns from rehearsals, if it wants any. `figures` are the run's results for training."""
    if not isinstance(setup.task, Rehearsing):
        return setup
    share = figures.get("best_step", figures["steps"]) / setup.steps(data)
    rehearse = _Rehearsals(setup, trainer.mesh, optimizer, share, trainer if setup.run.train.steps else None)
    previous = restore_task(setup.start, type(setup.task))
    with cpu.reusing_memory(trainer.mesh), preemption.watching():
        return dataclasses.replace(setup, task=setup.task.rehearsed(previous, data, rehearse))


@dataclasses.dataclass
class _Rehearsals:
    """They write nothing, and all take the steps of the first, so that one compiled program serves them."""

    setup: Setup
    mesh: Mesh
    optimizer: optax.GradientTransformation | None
    share: float
    """Of its planned steps, how many the run's model has had"""
    trainer: Trainer | None
    """The run's own, if its schedule does not depend on the size of the data"""
    _steps: int = 0

    def __call__(self, part: Dataset, asked: Dataset) -> Readout:
        setup, train = self.setup, self.setup.run.train
        self._steps = self._steps or setup.steps(part)
        batch_at = part.stream(train.seed, train.batch_size, self._steps, grid_for(self.mesh, train.accumulation))
        with quiet():  # the run has said it all
            length = batch_at(0).token_ids.shape[1]
            self.trainer = self.trainer or setup.trainer(length, self._steps, self.mesh, self.optimizer)
            state = self.trainer.step.init(setup.initial_params())
        steps = range(math.ceil(self.share * self._steps))
        for batch in progress_bar(iterable=feed(self.trainer, batch_at, steps), total=len(steps), unit="step"):
            if preemption.is_due():
                raise preemption.Preempted
            state, metrics = self.trainer.step(state, batch)
            metrics["loss"].block_until_ready()  # or every batch would be sent ahead
        runner = Runner(setup.featurizer.config, setup.run.compute, self.mesh, setup.start.pooling)
        return runner.sweep(setup._blended(state.params), setup.task, asked).readout
