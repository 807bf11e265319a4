"""`bertjax.batch_at`."""

from collections.abc import Mapping
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import one_call
from bertjax.core.batch import Batch
from bertjax.core.run_config import ConfigSource, given_models, read_run_config
from bertjax.parallel.mesh import make_mesh
from bertjax.training.build import build_run


@one_call()
def batch_at(config: ConfigSource = None, overrides: Mapping[str, Any] | None = None, *, step: int = 0) -> Batch:
    """The packed batch, as NumPy arrays, that this run would train on after `step` updates.

    Args:
        config: A TOML file or a mapping, as `train` takes it.
        overrides: Dotted keys on top of it.
        step: From 0.

    Returns:
        This host's rows, with their targets and weights.

    Examples:
        >>> examples = [("my card", "card"), ("a refund", "refund")]
        >>> int(bertjax.batch_at({"task": "classify", "model": folder, "data.train": examples}).weights["label"].sum())
        2
    """
    if step < 0:
        raise BertjaxError(f"step must be at least 0, not {step}")
    run_config = read_run_config(config, overrides)
    mesh = make_mesh(shards=run_config.train.shards)
    return build_run(run_config, mesh, models=given_models(config, overrides)).batch_at(step)
