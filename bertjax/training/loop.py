"""The one training loop. It knows no task, and decides only from values that all hosts share."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.base.prefetch import prefetch
from bertjax.core.batch import Batch
from bertjax.core.schema import Params
from bertjax.inference.predictor import Evaluation
from bertjax.parallel import hosts, preemption
from bertjax.training import divergence
from bertjax.training.best import Best
from bertjax.training.build import Run
from bertjax.training.callbacks import Callbacks
from bertjax.training.checkpoints import Checkpoints, Progress
from bertjax.training.compiling import compiled_ahead
from bertjax.training.datasets import HeldOut
from bertjax.training.objective import Metrics
from bertjax.training.reporting import Reporter
from bertjax.training.step import TrainState
from bertjax.training.task_step import TaskStep


def feed(step: TaskStep, batch_at: Callable[[int], Batch], steps: range) -> Iterator[Batch]:
    """Yield these steps' batches, built and sent to the devices ahead of their turn."""
    return prefetch(step.place(batch_at(number)) for number in steps)


class _Taken(NamedTuple):
    step: int
    metrics: Metrics


@dataclass
class Loop:
    run: Run
    held_out: HeldOut | None
    checkpoints: Checkpoints
    reporter: Reporter
    check_lock: Callable[[], None]
    callbacks: Callbacks
    best: Best = Best()
    evaluation: Evaluation | None = None
    """The evaluation of the step that was last paused at, if it had one."""
    _unread: list[_Taken] = field(default_factory=list)
    _first_loss: float | None = None
    _sound_step: int | None = None
    _normal_steps: int = 0
    _read_at: float = 0.0
    _empty_batches: int = 0
    _real_tokens: int = 0
    _all_tokens: int = 0

    def take_steps(self, state: TrainState, progress: Progress, steps: int) -> tuple[TrainState, dict[str, Any]]:
        """Train up to `steps`, unless patience or a callback ends it. Return the last state, and the run's speed."""
        start = int(state.step)
        self.best = progress.best
        self._first_loss = progress.first_loss
        self._sound_step = progress.sound_step
        began = time.perf_counter()
        self._read_at = began
        if progress.unlogged:
            self._pause(start, state, evaluates=True, saves=True, is_last=start >= steps, scalars=progress.unlogged)
        if start < steps and not self._is_over:
            with compiled_ahead(self.run.step, self.run.batch_at, range(start, steps)) as batch_at:
                state = self._take_steps(state, batch_at, range(start, steps))
        seconds = time.perf_counter() - began
        return state, {
            "seconds": seconds,
            "tokens_per_second": self._real_tokens / seconds,
            "real_token_share": self._real_tokens / self._all_tokens if self._all_tokens else None,
            "batches_without_targets": self._empty_batches,
        }

    def _take_steps(self, state: TrainState, batch_at: Callable[[int], Batch], steps: range) -> TrainState:
        train = self.run.config.train
        eval_every = train.eval_every
        if not eval_every and train.best_metric:
            eval_every = self.run.train_data.steps_in(1, train.batch_size)
        for step, batch in enumerate(feed(self.run.step, batch_at, steps), steps.start + 1):
            if self._is_over:
                break
            self.run.step.compile_for(batch)
            state, metrics = self.run.step(state, batch)
            # Metrics are read a step late, so the device has this step to get on with meanwhile.
            if self._unread and (step - 1) % train.log_every == 0:
                self.reporter.log(step - 1, self._read())
            self._unread.append(_Taken(step, metrics))
            self.reporter.advance()
            self.checkpoints.check()

            is_last = step == steps.stop
            evaluates = is_last or bool(eval_every and self.held_out and step % eval_every == 0)
            saves = is_last or step % train.checkpoint_every == 0
            calls_back = self.callbacks.exist and step % train.log_every == 0
            if preemption.is_due() or evaluates or saves or calls_back:
                self._pause(step, state, evaluates, saves, is_last)
        return state

    @property
    def _is_over(self) -> bool:
        return self.callbacks.ask_to_stop or self.best.has_outlasted(self.run.config.train.patience)

    def _pause(
        self,
        step: int,
        state: TrainState,
        evaluates: bool,
        saves: bool,
        is_last: bool,
        scalars: dict[str, float] | None = None,
    ) -> None:
        """Wait for the devices, check the weights, and then evaluate, log and save as asked."""
        train = self.run.config.train
        health = divergence.examine(state)  # queued behind the step, before any wait
        scalars = scalars or self._read()
        health = jax.tree.map(lambda x: x.item(), health)
        if not health.is_finite:
            raise self._diverged("a weight became NaN or infinite", step)
        is_high = divergence.is_high(scalars["loss"], self._first_loss)
        if health.is_hopeless or (health.is_large and is_high):
            raise self._diverged(f"the weights blew up, with a loss of {scalars['loss']:.3g},", step)

        unlogged = None
        self.evaluation = None
        try:
            if evaluates:
                self._evaluate(step, state.params, health)
            scores = self.evaluation.metrics if self.evaluation else None
            if evaluates or step % train.log_every == 0:
                self.reporter.log(step, scalars, scores)
                self.callbacks.send("log", step, scalars)
            if scores:
                self.callbacks.send("eval", step, scores)
        except preemption.Preempted:
            unlogged = scalars

        stops = bool(unlogged) or (preemption.is_due() and not (is_last or self._is_over))
        if saves or stops or self._is_over or self.best.step == step:
            if not (health.is_large or is_high):
                self._sound_step = None
            elif self._sound_step is None and step != self.checkpoints.latest:
                self._sound_step = self.checkpoints.latest
                self._normal_steps = 0
            self._save(step, state, Progress(self.best, unlogged, self._first_loss, self._sound_step))
            if stops or self.callbacks.exist:
                self.checkpoints.finish()
                self.callbacks.send("checkpoint", step, scalars)
        if stops:
            status(f"stopped by {preemption.cause()}, with step {step} saved; run the same command again to resume")
            raise preemption.Preempted
        self._read_at = time.perf_counter()

    def _save(self, step: int, state: TrainState, progress: Progress) -> None:
        logs = self.reporter.upload()

        def before_writing() -> None:
            self.check_lock()
            if logs:
                logs.result()

        self.checkpoints.save(step, state, progress, before_writing)

    def _evaluate(self, step: int, params: Params, health: divergence.Health) -> None:
        if not self.held_out:
            return
        local_scores, readout = self.run.evaluate(params, self.held_out)
        # Metrics are computed on each host, whose rounding could differ.
        evaluation = hosts.exchange("evaluating", local_scores)[0]
        self.evaluation = Evaluation(evaluation, readout)
        if not math.isfinite(evaluation["loss"]):
            raise self._diverged("the evaluation loss became NaN or infinite", step)
        if health.is_large and divergence.is_high(evaluation["loss"], self._first_loss):
            raise self._diverged(f"the weights blew up, with an evaluation loss of {evaluation['loss']:.3g},", step)
        if metric := self.run.config.train.best_metric:
            self.best = self.best.after(step, evaluation, metric, self.run.start.task.is_better_when_lower(metric))

    def _read(self) -> dict[str, float]:
        """Wait for the unread steps, check them, and return the last one's scalars."""
        unread = self._unread
        self._unread = []
        tokens = 0
        for taken, metrics in zip(unread, jax.device_get([taken.metrics for taken in unread]), strict=True):
            tokens += int(metrics.pop("tokens"))
            self._all_tokens += int(metrics.pop("capacity"))
            scalars = {name: float(value) for name, value in metrics.items()}
            self._empty_batches += scalars.pop("targets") == 0
            for name, what in ("loss", "the loss"), ("grad_norm", "the gradient"):
                if not math.isfinite(scalars[name]):
                    raise self._diverged(f"{what} became NaN or infinite", taken.step)
            if self._first_loss is None:
                self._first_loss = scalars["loss"] or None  # a batch without targets has none
            self._normal_steps += 1
            if divergence.is_high(scalars["loss"], self._first_loss):
                self._normal_steps = 0
            if self._sound_step is not None and self._normal_steps >= divergence.TRIAL_STEPS:
                self._sound_step = None
        self._real_tokens += tokens
        since = self._read_at
        self._read_at = time.perf_counter()
        return scalars | {"tokens_per_second": tokens / (self._read_at - since)}

    def _diverged(self, what: str, step: int) -> BertjaxError:
        if self._sound_step is not None:
            self.checkpoints.discard_after(self._sound_step)
        latest = self.checkpoints.latest
        kept = f"the checkpoint of step {latest} is kept" if latest else "no sound checkpoint had been saved"
        return BertjaxError(f"{what} at step {step}, and {kept}; lower train.learning_rate")
