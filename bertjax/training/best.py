"""The best evaluation so far, and when to stop waiting for a better one."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from bertjax.base.errors import BertjaxError, suggest

_BETTER_WHEN_LOWER = ("loss", "error", "mse", "mae", "perplexity", "error_rate")


class Best(NamedTuple):
    step: int = 0
    """0 before the first evaluation"""
    evaluation: dict[str, float] = {}  # noqa: RUF012
    waited: int = 0
    """Evaluations since, none of them better"""

    def after(self, step: int, evaluation: dict[str, float], metric: str) -> Self:
        if metric not in evaluation:
            raise BertjaxError(f"train.best_by is {metric!r}, which the task lacks; {suggest(metric, evaluation)}")
        if not self.step or _merit(evaluation, metric) > _merit(self.evaluation, metric):
            return type(self)(step, evaluation)
        return self._replace(waited=self.waited + 1)

    def has_outlasted(self, patience: int | None) -> bool:
        return patience is not None and self.waited >= patience


def _merit(evaluation: Mapping[str, float], metric: str) -> float:
    value = evaluation[metric]
    if math.isnan(value):
        return -math.inf
    name = metric.partition("@")[0].lower()  # loss@64 is the loss at one width
    return -value if name.endswith(_BETTER_WHEN_LOWER) else value
