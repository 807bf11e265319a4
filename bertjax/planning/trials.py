"""Work that may fail on any host, and is then passed over on all."""

from collections.abc import Callable
from typing import Any

from bertjax.base.errors import first_line
from bertjax.parallel import hosts

NO_TIME = "not tried within the time limit"


class PassedOver(Exception):
    """The message says why."""


def on_all_hosts(work: Callable[[], Any]) -> list[Any]:
    """Every host's result, which must be JSON."""
    result, problem = None, None
    try:
        result = work()
    except Exception as error:  # lowering, the compilers and the allocator each raise their own kinds
        is_full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        problem = f"{'out of memory' if is_full else 'failed'}: {first_line(error):.200}"
    results, problems = zip(*hosts.exchange("trying a setting", (result, problem)), strict=True)
    for host, problem in enumerate(problems):
        if problem:
            raise PassedOver(problem if all(problems) else f"on host {host}, {problem}")
    return list(results)
