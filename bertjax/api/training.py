"""`bertjax.train`."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax

from bertjax.api.model import Model
from bertjax.api.setup import Setup
from bertjax.core.errors import BertjaxError
from bertjax.core.files import write_json
from bertjax.core.notices import notice, status
from bertjax.core.run_config import ConfigSource, RunConfig, read_run_config
from bertjax.core.schema import Params
from bertjax.formats import native
from bertjax.parallel import compilation_cache, cpu
from bertjax.parallel.mesh import describe, grid_for, make_mesh
from bertjax.training.checkpoints import Checkpoints, describe_run
from bertjax.training.loop import Loop
from bertjax.training.reporting import Reporter


class Trained(NamedTuple):
    model: Model
    folder: Path
    results: dict[str, Any]


def train(config: ConfigSource = None, overrides: Mapping[str, Any] | None = None) -> Model:
    """Train as a TOML file or a mapping says, with dotted `overrides` on top. Run again, it resumes."""
    return run_training(read_run_config(config, overrides)).model


def run_training(run: RunConfig) -> Trained:
    if not run.output:
        raise BertjaxError("output is not set; give a folder for the model, checkpoints and metrics")
    if run.train.best_metric and not run.data.eval:
        raise BertjaxError("train.best_by and train.patience compare evaluations; set data.eval")
    output = Path(run.output).expanduser()
    native.check_destination(output / "model")
    compilation_cache.enable()
    setup = Setup.read(run)
    data, held_out = setup.training_data(), setup.evaluation_data()

    steps, mesh = setup.steps(data), make_mesh(shards=run.train.shards)
    batch_at = data.stream(run.train.seed, run.train.batch_size, steps, grid_for(mesh, run.train.accumulation))
    trainer = setup.trainer(batch_at(0).token_ids.shape[1], steps, mesh)
    compute = trainer.bert.compute
    status(f"devices: {describe(mesh)}; {compute.dtype}, {compute.attention} attention, {run.train.parallel}")

    def evaluate(params: Params) -> dict[str, float]:
        assert held_out is not None
        return setup.evaluate(params, held_out, mesh)

    description = describe_run(run, setup.featurizer.config, data.fingerprint(), steps)
    with closing(Checkpoints(output / "checkpoints", run.train.keep_checkpoints, description)) as checkpoints:
        start, like = checkpoints.latest, trainer.abstract_state()
        if checkpoints.best.has_outlasted(run.train.patience):
            steps = start
        if start >= steps:
            notice(f"{output} has already reached step {start}; choose another output to train afresh")
        elif start:
            status(f"resuming from step {start}")
        state = checkpoints.restore(start, like) if start else trainer.initial_state(setup.initial_params())
        eval_every = run.train.eval_every or (data.steps_in(1, run.train.batch_size) if run.train.best_metric else 0)
        with closing(Reporter(output, start, steps)) as reporter, cpu.reusing_memory(mesh):
            loop = Loop(trainer, checkpoints, reporter, evaluate if held_out else None, eval_every, checkpoints.best)
            state, figures = loop.run(state, batch_at, start, steps)
        reached, best = int(state.step), loop.best
        if best.step:
            status(f"stopped at step {reached}; keeping step {best.step}, the best by {run.train.best_metric}")
            state, figures = checkpoints.restore(best.step, like), figures | {"best_step": best.step}
        evaluation = best.evaluation or loop.evaluation or (evaluate(state.params) if held_out else {})

    model = setup.model(jax.device_get(state.params))
    model.save(output / "model")
    progress = {"steps": reached, "resumed_from": start, "loss": reporter.last.get("loss")}
    results = {"train": progress | data.summary() | figures, "eval": evaluation}
    write_json(output / "results.json", results)
    return Trained(model, output / "model", results)
