"""Compiling the step for each shape of batch that a run has, before its turn."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from bertjax.base.notices import status
from bertjax.core.batch import Batch
from bertjax.data.stream import Stream, first_steps
from bertjax.training import divergence
from bertjax.training.task_step import TaskStep

_STEPS_AHEAD = 5000  # about as long as a compilation, for the shortest steps; planning them takes under a second
_AT_ONCE = 4


@contextlib.contextmanager
def compiled_ahead(
    task_step: TaskStep, batch_at: Callable[[int], Batch], steps: range
) -> Iterator[Callable[[int], Batch]]:
    """Compile the first steps' shapes side by side, and yield `batch_at`, which now looks out for later ones."""
    like = task_step.state_shapes()
    known = first_steps(batch_at, steps[:_STEPS_AHEAD])

    def lower(batch: Batch) -> Any:
        return task_step.compiled_for(like).lower(like, batch)

    def compile_first_shapes() -> None:
        batches = [task_step.place(batch_at(step)) for step in known.values()]
        programs = [compiler.submit(divergence.examine.lower(like).compile)]
        # Tracing stays in this thread, which has the caller's JAX settings.
        with contextlib.suppress(Exception):  # it comes again below, where the hosts deal with it together
            for batch in batches:
                programs.append(compiler.submit(lower(batch).compile))
        wait(programs)
        for batch in batches:
            task_step.compile_for(batch)

    def looking_ahead(step: int) -> Batch:
        later = step + _STEPS_AHEAD
        if isinstance(batch_at, Stream) and later in steps and (shape := batch_at.shape_at(later)) not in known:
            known[shape] = later
            batch = batch_at(later)
            compiler.submit(lambda: lower(task_step.place(batch)).compile())  # an error comes again at that step
        return batch_at(step)

    if len(known) > 1:
        shapes = ", ".join(f"{shape.rows} x {shape.length}" for shape in sorted(filter(None, known)))
        status(f"compiling for batches of {shapes} tokens")
    with ThreadPoolExecutor(_AT_ONCE, "bertjax-compile") as compiler:
        compile_first_shapes()
        yield looking_ahead
