"""One workload of `bench --suite`, set up on made-up data and ready to be timed."""

from typing import Any

from jax.sharding import Mesh

from bertjax.base.notices import quiet
from bertjax.core.run_config import RunConfig
from bertjax.nn.compute import kernels_in_use
from bertjax.planning.bench import estimate_for
from bertjax.planning.dry_run import dry_run_on_made_up_data
from bertjax.planning.forward import Forward
from bertjax.planning.timing import time_steps


class TrainingTimer:
    def __init__(self, run: RunConfig, mesh: Mesh) -> None:
        self._setup, self._trainer, self._batch_at, _ = dry_run_on_made_up_data(run, mesh)

    def compile(self) -> None:
        """It meets no other host, so several can compile side by side."""
        step, state = self._trainer.step, self._trainer.abstract_state()
        step.compiled_for(state).lower(state, step.place(self._batch_at(0))).compile()

    def time(self, steps: int) -> dict[str, Any]:
        trainer = self._trainer
        figures = time_steps(trainer, trainer.step.init(self._setup.initial_params()), self._batch_at, steps, None)
        if not figures["finite"]:
            raise ArithmeticError("the loss or a gradient is not finite")
        length = figures["workload"]["length"]
        return figures | {"kernels": kernels_in_use(trainer.bert_at(length).compute, trainer.bert.config, length)}

    def estimate(self) -> dict[str, Any] | None:
        return estimate_for(self._trainer, self._batch_at(0))


class ForwardTimer:
    def __init__(self, run: RunConfig, mesh: Mesh) -> None:
        self._run = run
        self._mesh = mesh

    def compile(self) -> None:
        """A forward pass compiles quickly, so that is left to its first call."""

    def time(self, steps: int) -> dict[str, Any]:
        with quiet():  # which would say that the text is made up
            forward = Forward.read(self._run, self._mesh)
        return forward.time(self._run.compute, steps)

    def estimate(self) -> None:
        """`plan` has none for a forward pass."""
