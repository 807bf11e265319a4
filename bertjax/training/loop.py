"""The one training loop. It knows no task."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.core.batch import Batch
from bertjax.core.errors import BertjaxError
from bertjax.core.schema import Params
from bertjax.parallel.prefetch import prefetch
from bertjax.training.best import Best
from bertjax.training.checkpoints import Checkpoints
from bertjax.training.reporting import Reporter
from bertjax.training.step import Metrics, State, Trainer


class Fed(NamedTuple):
    batch: Batch
    real_tokens: int
    all_tokens: int


def feed(trainer: Trainer, batch_at: Callable[[int], Batch], steps: range) -> Iterator[Fed]:
    """These steps' batches, built and sent to the devices ahead of their turn."""
    batches = map(batch_at, steps)
    return prefetch(Fed(trainer.place(b), int(np.count_nonzero(b.sequence_ids)), b.sequence_ids.size) for b in batches)


class _Taken(NamedTuple):
    step: int
    metrics: Metrics
    real_tokens: int


@dataclass
class Loop:
    trainer: Trainer
    checkpoints: Checkpoints
    reporter: Reporter
    evaluate: Callable[[Params], dict[str, float]] | None
    eval_every: int
    best: Best
    evaluation: dict[str, float] | None = None
    """The newest evaluation"""
    _unread: list[_Taken] = field(default_factory=list)
    _read_at: float = 0.0
    _empty_batches: int = 0

    def run(
        self, state: State, batch_at: Callable[[int], Batch], start: int, steps: int
    ) -> tuple[State, dict[str, Any]]:
        """Train from step `start` to `steps`. Gives the last state, and figures about the steps taken."""
        train = self.trainer.train
        began = self._read_at = time.perf_counter()
        real_tokens = all_tokens = 0
        for step, fed in enumerate(feed(self.trainer, batch_at, range(start, steps)), start + 1):
            state, metrics = self.trainer.step(state, fed.batch)
            # Metrics are read a step late, so the device has this step to get on with meanwhile.
            if self._unread and (step - 1) % train.log_every == 0:
                self.reporter.log(step - 1, self._read())
            self._unread.append(_Taken(step, metrics, fed.real_tokens))
            real_tokens, all_tokens = real_tokens + fed.real_tokens, all_tokens + fed.all_tokens
            self.reporter.advance()

            evaluates = step == steps or bool(self.eval_every and self.evaluate and step % self.eval_every == 0)
            saves = step == steps or step % train.checkpoint_every == 0
            if evaluates or saves:
                self._pause(step, state, evaluates, saves)
            if self.best.has_outlasted(train.patience):
                break
        seconds = time.perf_counter() - began
        return state, {
            "seconds": seconds,
            "tokens_per_second": real_tokens / seconds,
            "real_token_share": real_tokens / all_tokens if all_tokens else None,
            "batches_without_targets": self._empty_batches,
        }

    def _pause(self, step: int, state: State, evaluates: bool, saves: bool) -> None:
        train, scalars = self.trainer.train, self._read()
        if not _all_finite(state):
            raise self._diverged("a weight", step)
        if evaluates and self.evaluate:
            self.evaluation = self.evaluate(state.params)
            if not math.isfinite(self.evaluation["loss"]):
                raise self._diverged("the evaluation loss", step)
            if train.best_metric:
                self.best = self.best.after(step, self.evaluation, train.best_metric)
                saves |= self.best.step == step or self.best.has_outlasted(train.patience)
        if evaluates or step % train.log_every == 0:
            self.reporter.log(step, scalars, self.evaluation if evaluates else None)
        if saves:
            self.checkpoints.save(step, state, self.best)
        self._read_at = time.perf_counter()

    def _read(self) -> dict[str, float]:
        """Wait for the unread steps and check them. Gives the last one's scalars."""
        taken, self._unread = self._unread, []
        for one, metrics in zip(taken, jax.device_get([one.metrics for one in taken]), strict=True):
            scalars = {name: float(value) for name, value in metrics.items()}
            self._empty_batches += scalars.pop("targets") == 0
            for name, what in ("loss", "the loss"), ("grad_norm", "the gradient"):
                if not math.isfinite(scalars[name]):
                    raise self._diverged(what, one.step)
        since, self._read_at = self._read_at, time.perf_counter()
        return scalars | {"tokens_per_second": sum(one.real_tokens for one in taken) / (self._read_at - since)}

    def _diverged(self, what: str, step: int) -> BertjaxError:
        latest = self.checkpoints.latest
        kept = f"the checkpoint of step {latest} is kept" if latest else "no checkpoint had been saved"
        return BertjaxError(f"{what} became NaN or infinite at step {step}, and {kept}; lower train.learning_rate")


@jax.jit
def _all_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
