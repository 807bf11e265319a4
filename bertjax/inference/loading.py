"""`bertjax.load`: from a checkpoint and config keys to a `Model`."""

import os
from collections.abc import Mapping
from typing import Any

import jax

from bertjax.base.notices import one_call
from bertjax.base.storage import PathName
from bertjax.core.initialize import fill_missing
from bertjax.core.run_config import read_run_config
from bertjax.core.schema import (
    POOLER,
)
from bertjax.formats import guard
from bertjax.formats.detect import read_checkpoint
from bertjax.inference.model import Model
from bertjax.inference.overrides import POOLING_KEYS, describe_task
from bertjax.parallel.devices import devices
from bertjax.tasks.stored import choose_task, keys_of, restore_data_keys


@one_call()
def load(
    source: PathName,
    overrides: Mapping[str, Any] | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: PathName | None = None,
) -> Model:
    """Open a checkpoint of any supported format; or make fresh weights from a preset (`tiny` to `large`) or a config.

    Args:
        source: A Hub name, a folder, a file or a TensorFlow prefix.
        overrides: Config keys, such as `{"compute.dtype": "float32"}` or `{"architecture.pretraining_heads": False}`.
        revision: A Hub model's branch, tag or commit.
        subfolder: The folder inside `source` that has the model.
        base: For a PEFT adapter, the model that it adapts, in place of the one that it names.

    Returns:
        The model, with its tokenizer and task where the checkpoint has them.

    Examples:
        >>> bertjax.load(folder, {"architecture.max_positions": 8}).config.max_positions
        8
    """
    run = read_run_config(overrides)
    devices(run.compute.device)
    checkpoint = read_checkpoint(
        os.fspath(source),
        run.architecture,
        run.tokenizer,
        revision=revision,
        subfolder=subfolder,
        base=None if base is None else os.fspath(base),
    )
    params = checkpoint.params or fill_missing({}, checkpoint.config, (POOLER,), run.train.seed, run.train.init)
    task, limit = choose_task(checkpoint, run, overrides or {}), run.data.max_length
    used = {"architecture", "tokenizer", "compute", "data.max_length", "data.long_texts", *POOLING_KEYS, *keys_of(task)}
    run.report_unused(
        used if checkpoint.params else used | {"train.seed", "train.init"}, f"loading {describe_task(task)}"
    )
    data_keys = {key: value for key, value in restore_data_keys(checkpoint).items() if key != "max_length" or not limit}
    if run.data.long_texts:
        data_keys["long_texts"] = run.data.long_texts
    model = Model(
        checkpoint.config,
        jax.device_put(params),
        checkpoint.tokenizer,
        task,
        run.embed.pooling_for(checkpoint),
        limit or checkpoint.max_length,
        run.compute,
        None if task else checkpoint.task,
        data_keys,
        checkpoint.adapter,
        _read_from=(*guard.model(os.fspath(source), subfolder), *(guard.model(os.fspath(base)) if base else ())),
        unrun=checkpoint.unrun,
    )
    is_changed = any(not key.startswith("compute.") for key in run.given)
    return model._with_provenance((checkpoint.without_metrics() if is_changed else checkpoint).provenance)
