"""A run's step and batches, for planning and timing. Made-up data stands in when the run's own is not at hand."""

from collections.abc import Callable

from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.batch import Batch
from bertjax.core.run_config import RunConfig
from bertjax.data.corpus.prepare import is_prepared, list_files
from bertjax.data.stream import first_steps
from bertjax.training.build import Run, build_run

# Tokenizing more would take longer than the answer is worth.
_MOST_DATA_BYTES = 2**27
_STEPS_SAMPLED = 200
_TOKENS_SAMPLED = 2**22
_STEPS_SEARCHED = 50_000


def dry_run(config: RunConfig, mesh: Mesh) -> Run:
    """Build the run, on made-up data if its own cannot be used."""
    obstacle = why_not_own_data(config)
    if obstacle:
        notice(f"made-up text of the full length stands in for the data, as {obstacle}")
    return build_run(config, mesh, synthetic=bool(obstacle))


def known_steps(run: Run) -> int | None:
    """Return the steps of the whole run, or None if that depends on data that was not read."""
    if run.start.sources.train or run.start.teacher:
        return run.steps
    return run.config.train.steps


def sample_batches(batch_at: Callable[[int], Batch], steps: int | None) -> list[Batch]:
    """Return the first batches and one of each later shape. The last is the largest, and decides if the run fits."""
    count = max(min(_STEPS_SAMPLED, _TOKENS_SAMPLED // batch_at(0).token_ids.size), 1)
    step_by_shape = first_steps(batch_at, range(min(steps or 1, _STEPS_SEARCHED)))
    batches = map(batch_at, {*range(count), *step_by_shape.values()})
    return sorted(batches, key=lambda batch: (batch.token_ids.size, batch.token_ids.shape[1]))


def why_not_own_data(config: RunConfig) -> str | None:
    """Return the reason why the run's own data cannot be used, or None if it can."""
    if not config.data.train:
        return "data.train is not set"
    try:
        untokenized = [name for name in config.data.train if isinstance(name, str) and not is_prepared(name)]
        size = sum(file.size for file in list_files(untokenized))
    except BertjaxError as error:
        return str(error)
    if size > _MOST_DATA_BYTES:
        return f"data.train is larger than {_MOST_DATA_BYTES >> 20} MiB"
    return None
