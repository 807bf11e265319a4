"""Work that may fail on any host, with one verdict for all of them."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax

from bertjax.base.errors import BertjaxError, first_line
from bertjax.parallel import hosts

NO_TIME = "not tried within the time limit"


class PassedOver(Exception):
    """A setting cannot be timed. The message says why."""


class Outcome(NamedTuple):
    """Whether a check passed on one host, and what it found."""

    ok: bool
    detail: str


def on_all_hosts(work: Callable[[], Any]) -> list[Any]:
    """Return every host's result, which must be JSON. If any host fails, all raise `PassedOver`."""
    result = None
    problem = None
    try:
        result = work()
    except Exception as error:  # lowering, the compilers and the allocator each raise their own kinds
        is_full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        verdict = "out of memory" if is_full else "failed"
        problem = f"{verdict}: {first_line(error):.200}"
    results, problems = zip(*hosts.exchange("trying a setting", (result, problem)), strict=True)
    if all(problems):
        raise PassedOver(problems[0])
    for host, problem in enumerate(problems):
        if problem:
            raise PassedOver(f"on host {host}, {problem}")
    return list(results)


def attempt(check: Callable[..., Any], *arguments: Any) -> Outcome:
    """Make a check on this host. Whatever it raises is its failure."""
    try:
        return Outcome(True, check(*arguments))
    except BertjaxError as error:
        return Outcome(False, " ".join(str(error).splitlines()))
    except Exception as error:  # JAX, its compilers and a bucket's client each raise their own kinds
        return Outcome(False, f"{type(error).__name__}: {first_line(error):.300}")


def combined(outcome: Outcome, name: str) -> dict[str, Any]:
    """Return all hosts' verdict on a check: each failure with the hosts that had it, or what the first host found."""
    outcomes = from_all_hosts(f"checking {name}", outcome)
    hosts_by_failure = defaultdict[str, list[str]](list)
    for host, (ok, detail) in enumerate(outcomes):
        if not ok:
            hosts_by_failure[detail].append(str(host))
    if not hosts_by_failure or len(outcomes) == 1:
        ok, detail = outcomes[0]
        return {"ok": ok, "detail": detail}
    failures = [f"on host {', '.join(numbers)}: {detail}" for detail, numbers in hosts_by_failure.items()]
    return {"ok": False, "detail": "; ".join(failures)}


def has_other_hosts() -> bool:
    """Say whether this host has joined others. Where its devices do not start, JAX cannot tell, and it has not."""
    with suppress(RuntimeError):
        return jax.distributed.is_initialized() and jax.process_count() > 1
    return False


def from_all_hosts(topic: str, value: Any) -> list[Any]:
    """Return every host's value. Unlike `hosts.exchange`, this also works where the devices do not start."""
    return hosts.exchange(topic, value) if has_other_hosts() else [value]
