"""The best evaluation so far, and when to stop waiting for a better one."""

import math
from typing import NamedTuple, Self

from bertjax.base.errors import BertjaxError, suggest


class Best(NamedTuple):
    step: int = 0
    """The best step, or 0 before the first evaluation."""
    evaluation: dict[str, float] = {}  # noqa: RUF012
    waited: int = 0
    """How many evaluations there have been since, none of them better."""

    def after(self, step: int, evaluation: dict[str, float], metric: str, is_better_when_lower: bool) -> Self:
        """Return the best, now that this step has been evaluated."""
        if metric not in evaluation:
            raise BertjaxError(f"train.best_by is {metric!r}, which the task lacks; {suggest(metric, evaluation)}")
        sign = -1 if is_better_when_lower else 1
        if not self.step or _merit(sign * evaluation[metric]) > _merit(sign * self.evaluation[metric]):
            return type(self)(step, evaluation)
        return self._replace(waited=self.waited + 1)

    def has_outlasted(self, patience: int | None) -> bool:
        return patience is not None and self.waited >= patience


def _merit(value: float) -> float:
    return -math.inf if math.isnan(value) else value
