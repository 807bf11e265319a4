"""`bertjax.train`."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import write_json
from bertjax.base.notices import notice, status
from bertjax.core.batch import Batch
from bertjax.core.run_config import ConfigSource, RunConfig, read_run_config
from bertjax.core.schema import Params
from bertjax.core.task import Dataset
from bertjax.data.ragged import digest
from bertjax.formats import native
from bertjax.inference.model import Model
from bertjax.parallel import cluster, cpu, hosts, preemption, transfer
from bertjax.parallel.devices import devices
from bertjax.parallel.mesh import describe, grid_for, make_mesh
from bertjax.pretraining import vocabulary
from bertjax.pretraining.prepare import with_corpus_vocabulary, with_saved_vocabulary
from bertjax.run.setup import Setup
from bertjax.training.best import Best
from bertjax.training.checkpoint_folder import complete_steps
from bertjax.training.checkpoints import Checkpoints, Progress
from bertjax.training.loop import Loop
from bertjax.training.output import holding
from bertjax.training.reporting import FileReporter, Reporter
from bertjax.training.run_record import describe_run
from bertjax.training.step import Trainer

# Hosts may reach the same files by different paths, so their content is compared instead.
_OWN_TO_A_HOST = ("cluster.", "output", "data.train", "data.eval")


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
    output = storage.as_path(run.output)
    with cluster.joined(run.cluster):
        job = _Job.read(run, output)
        with holding(output) as check_lock:
            params, results = job.train(check_lock)
            model = job.setup.model(params)

            def write() -> dict[str, Any]:
                model.save(str(output / "model"))
                write_json(output / "results.json", results)
                return results

            return Trained(model, output / "model", hosts.from_leader("writing the model", write))


@dataclasses.dataclass(frozen=True)
class _Job:
    run: RunConfig
    output: Path
    setup: Setup
    data: Dataset
    held_out: Dataset | None
    trainer: Trainer
    batch_at: Callable[[int], Batch]

    @classmethod
    def read(cls, run: RunConfig, output: Path) -> "_Job":
        mesh, train = make_mesh(devices(run.compute.device), run.train.shards), run.train
        if jax.process_count() > 1:
            values = run.dotted()
            hosts.check_same({key: value for key, value in values.items() if not key.startswith(_OWN_TO_A_HOST)})
        with hosts.together("reading the model and the data"):
            native.check_destination(output / "model")
            resumes = bool(complete_steps(output / "checkpoints"))
            given = with_saved_vocabulary(run, output / "checkpoints") if resumes else run
            setup = Setup.read(with_corpus_vocabulary(given))
            data, held_out = setup.training_data(), setup.evaluation_data()
            steps = setup.steps(data)
            batch_at = data.stream(train.seed, train.batch_size, steps, grid_for(mesh, train.accumulation))
            trainer = setup.trainer(batch_at(0).token_ids.shape[1], steps, mesh)
        if jax.process_count() > 1:
            contents = {"data.train": data.fingerprint(), "data.eval": held_out and held_out.fingerprint()}
            hosts.check_same(contents | {"model": digest(*jax.tree.leaves(setup.start.params))})
        compute = trainer.bert.compute
        status(f"devices: {describe(mesh)}; {compute.dtype}, {compute.attention} attention, {train.parallel}")
        return cls(run, output, setup, data, held_out, trainer, batch_at)

    def train(self, check_lock: Callable[[], None]) -> tuple[Params, dict[str, Any]]:
        """The parameters to keep, on this host, and the results."""
        train, trainer, steps = self.run.train, self.trainer, self.setup.steps(self.data)
        eval_every = train.eval_every or (self.data.steps_in(1, train.batch_size) if train.best_metric else 0)
        evaluate, like = self._evaluate if self.held_out else None, trainer.abstract_state()
        with closing(self._open_checkpoints(steps)) as checkpoints:
            state, progress = checkpoints.resume(like) or (
                trainer.initial_state(self.setup.initial_params()),
                Progress(),
            )
            start = checkpoints.latest
            steps = start if progress.best.has_outlasted(train.patience) else steps
            if start >= steps and not progress.unlogged:
                notice(f"{self.output} has already reached step {start}; choose another output to train afresh")
            elif start:
                status(f"resuming from step {start}")
            logged = start - bool(progress.unlogged)
            reporter = FileReporter(self.output, logged, steps) if hosts.is_leader() else Reporter()
            with closing(reporter), cpu.reusing_memory(trainer.mesh), preemption.watching():
                loop = Loop(trainer, checkpoints, reporter, evaluate, eval_every, check_lock)
                state, figures = loop.run(state, progress, self.batch_at, steps)
                checkpoints.wait()
            reached, best = int(state.step), loop.best
            try:
                state = checkpoints.restore(best.step, like)[0] if best.step not in (0, reached) else state
            except BertjaxError as error:
                notice(f"{error}; keeping the last model in place of the best")
                best = Best()
        if best.step:
            status(f"stopped at step {reached}; keeping step {best.step}, the best by {train.best_metric}")
            figures["best_step"] = best.step
        evaluation = best.evaluation or loop.evaluation or (evaluate(state.params) if evaluate else {})
        summary = {"steps": reached, "resumed_from": start, "loss": reporter.last.get("loss")} | self.data.summary()
        return transfer.fetch(state.params, trainer.mesh), {"train": summary | figures, "eval": evaluation}

    def _evaluate(self, params: Params) -> dict[str, float]:
        assert self.held_out is not None
        return self.setup.evaluate(params, self.held_out, self.trainer.mesh)

    def _open_checkpoints(self, steps: int) -> Checkpoints:
        folder, featurizer = self.output / "checkpoints", self.setup.featurizer
        fingerprints = self.data.fingerprint(), self.held_out.fingerprint() if self.held_out else None
        description = describe_run(self.run, featurizer.config, steps, *fingerprints)
        checkpoints = Checkpoints(folder, self.run.train.keep_checkpoints, description)
        if hosts.is_leader() and not checkpoints.latest:
            is_fresh = not (self.setup.start.params or self.setup.teacher or self.run.tokenizer.source)
            if is_fresh and featurizer.tokenizer.vocab_size == featurizer.config.vocab_size:
                vocabulary.write(folder, featurizer.tokenizer)
            else:
                vocabulary.remove(folder)
        return checkpoints
