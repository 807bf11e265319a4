"""A search for the fastest settings, one choice at a time and within a time limit.

Every decision is made from the slowest host's times and any host's failure, so all hosts make the same ones.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.parallel import hosts
from bertjax.planning.report import as_arguments
from bertjax.planning.trials import NO_TIME, PassedOver, on_all_hosts

Keys = Mapping[str, Any]
Choice = Callable[[Keys], Sequence[Keys]]
"""The changes that are worth trying on the best keys so far"""
Timer = Callable[[int], float]
"""The seconds that so many steps take, once they are warm"""

_NOISE = 0.03  # a smaller gain does not replace a setting
_SHARE_A_TRIAL = 0.025  # of the time limit, for its timed steps; most goes into compiling


@dataclass
class Search:
    prepare: Callable[[Keys], Timer]
    """It must use no collective, as it may fail on one host alone"""
    steps: int
    """At most. The first setting that runs lowers it to suit the time limit, and all then time the same steps."""
    time_limit: float
    clock: Callable[[], float] = time.monotonic
    _trials: list[dict[str, Any]] = field(default_factory=list)

    def run(self, start: Keys, choices: Sequence[Choice]) -> dict[str, Any]:
        self._began, self._longest = self.clock(), 0.0
        best = first = self._try(start)
        for choice in choices:
            for keys in [{**best["keys"], **change} for change in choice(best["keys"])]:
                if all(keys != trial["keys"] for trial in self._trials):
                    trial = self._try(keys)
                    best = trial if _is_faster(trial, best) else best
        if best["step_ms"] is None:
            raise BertjaxError(f"no setting that was tried runs; with the config's own: {first['problem']}")
        return {
            "keys": {key: value for key, value in best["keys"].items() if value is not None},
            "step_ms": best["step_ms"],
            "speedup": first["step_ms"] and first["step_ms"] / best["step_ms"],
            "steps": self.steps,
            "seconds": self._elapsed(),
            "trials": self._trials,
        }

    def _try(self, keys: Keys) -> dict[str, Any]:
        trial: dict[str, Any] = {"keys": dict(keys), "step_ms": None, "problem": None}
        began = self._elapsed()
        if self._trials and began + self._longest > self.time_limit:
            trial["problem"] = NO_TIME
        else:
            status(f"trying {as_arguments(keys)}")
            try:
                trial["step_ms"] = 1000 * self._step_seconds(keys)
            except PassedOver as reason:
                trial["problem"] = str(reason)
            status(f"  {trial['problem'] or format(trial['step_ms'], '.1f') + ' ms a step'}")
            self._longest = max(self._longest, self._elapsed() - began)
        self._trials.append(trial)
        return trial

    def _step_seconds(self, keys: Keys) -> float:
        timer = functools.cache(lambda: self.prepare(keys))
        on_all_hosts(lambda: bool(timer()))
        one = max(on_all_hosts(lambda: timer()(1)))
        if not any(trial["step_ms"] for trial in self._trials):
            self.steps = max(int(min(self.steps, _SHARE_A_TRIAL * self.time_limit / one)), 1)
        elif self.steps > 1 and self._elapsed() + self.steps * one > self.time_limit:
            raise PassedOver(f"too slow to time within the limit: one step took {1000 * one:.1f} ms")
        return one if self.steps == 1 else max(on_all_hosts(lambda: timer()(self.steps))) / self.steps

    def _elapsed(self) -> float:
        return max(hosts.exchange("reading the clock", self.clock() - self._began))


def _is_faster(trial: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
    if trial["step_ms"] is None:
        return False
    return best["step_ms"] is None or trial["step_ms"] < (1 - _NOISE) * best["step_ms"]
