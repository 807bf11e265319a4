"""One workload of `bench --suite`, set up on made-up data and ready to be timed."""

from typing import Any

from jax.sharding import Mesh

from bertjax.base.notices import quiet
from bertjax.core.run_config import RunConfig
from bertjax.nn.compute import kernels_in_use
from bertjax.planning.bench import estimate_for
from bertjax.planning.forward import Forward
from bertjax.planning.timing import time_steps
from bertjax.training.build import build_run


class TrainingTimer:
    def __init__(self, run: RunConfig, mesh: Mesh) -> None:
        self._run = build_run(run, mesh, synthetic=True)

    def compile(self) -> None:
        """It meets no other host, so several can compile side by side."""
        step = self._run.step
        state = step.state_shapes()
        step.compiled_for(state).lower(state, step.place(self._run.batch_at(0))).compile()

    def time(self, steps: int) -> dict[str, Any]:
        task_step = self._run.step
        figures = time_steps(
            task_step, task_step.init(self._run.start.initial_params()), self._run.batch_at, steps, None
        )
        if not figures["finite"]:
            raise ArithmeticError("the loss or a gradient is not finite")
        length = figures["workload"]["length"]
        return figures | {"kernels": kernels_in_use(task_step.bert_at(length).compute, task_step.bert.config, length)}

    def estimate(self) -> dict[str, Any] | None:
        return estimate_for(self._run.step, self._run.batch_at(0))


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
