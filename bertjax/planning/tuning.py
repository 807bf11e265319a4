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
"""A choice gives the changes that are worth trying on the best keys so far."""
Timer = Callable[[int], float]
"""A timer gives the seconds that so many steps take, once they are warm."""

_NOISE = 0.03  # a smaller gain does not replace a setting
_SHARE_A_TRIAL = 0.025  # of the time limit, for its timed steps; most goes into compiling


@dataclass
class Search:
    make_timer: Callable[[Keys], Timer]
    """It must use no collective, as it may fail on one host alone."""
    steps: int
    """A trial times at most this many. The first setting that runs lowers it, for all, to suit the time limit."""
    time_limit: float
    clock: Callable[[], float] = time.monotonic
    _trials: list[dict[str, Any]] = field(default_factory=list)

    def run(self, start: Keys, choices: Sequence[Choice]) -> dict[str, Any]:
        """Try each choice on the best keys so far, and return the winner with all the trials."""
        self._began = self.clock()
        self._longest_trial = 0.0
        first = self._try(start)
        best = first
        for choice in choices:
            candidates = [{**best["keys"], **change} for change in choice(best["keys"])]
            for keys in candidates:
                if any(keys == trial["keys"] for trial in self._trials):
                    continue
                trial = self._try(keys)
                if _is_faster(trial, best):
                    best = trial
        if best["step_ms"] is None:
            raise BertjaxError(f"no setting that was tried runs; with the config's own: {first['problem']}")
        return {
            "keys": {key: value for key, value in best["keys"].items() if value is not None},
            "step_ms": best["step_ms"],
            "speedup": first["step_ms"] / best["step_ms"] if first["step_ms"] else None,
            "steps": self.steps,
            "seconds": self._elapsed(),
            "trials": self._trials,
        }

    def _try(self, keys: Keys) -> dict[str, Any]:
        """Time these keys if the limit leaves room, and record the trial."""
        trial: dict[str, Any] = {"keys": dict(keys), "step_ms": None, "problem": None}
        began = self._elapsed()
        if self._trials and began + self._longest_trial > self.time_limit:
            trial["problem"] = NO_TIME
        else:
            status(f"trying {as_arguments(keys)}")
            try:
                trial["step_ms"] = 1000 * self._step_seconds(keys)
                status(f"  {trial['step_ms']:.1f} ms a step")
            except PassedOver as reason:
                trial["problem"] = str(reason)
                status(f"  {reason}")
            self._longest_trial = max(self._longest_trial, self._elapsed() - began)
        self._trials.append(trial)
        return trial

    def _step_seconds(self, keys: Keys) -> float:
        """Return the slowest host's time for a step. A single step comes first, to see how many there is time for."""
        get_timer = functools.cache(lambda: self.make_timer(keys))

        def seconds_for(steps: int) -> float:
            return max(on_all_hosts(lambda: get_timer()(steps)))

        on_all_hosts(lambda: bool(get_timer()))  # no host enters a collective until all have a timer
        single = seconds_for(1)
        if not any(trial["step_ms"] for trial in self._trials):
            affordable = _SHARE_A_TRIAL * self.time_limit / single
            self.steps = max(int(min(self.steps, affordable)), 1)
        elif self.steps > 1 and self._elapsed() + self.steps * single > self.time_limit:
            raise PassedOver(f"too slow to time within the limit: one step took {1000 * single:.1f} ms")
        if self.steps == 1:
            return single
        return seconds_for(self.steps) / self.steps

    def _elapsed(self) -> float:
        return max(hosts.exchange("reading the clock", self.clock() - self._began))


def _is_faster(trial: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
    if trial["step_ms"] is None:
        return False
    return best["step_ms"] is None or trial["step_ms"] < (1 - _NOISE) * best["step_ms"]
