"""`bertjax.train`."""

import dataclasses
import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from bertjax.base import settings, storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import read_json
from bertjax.base.notices import notice, one_call, status
from bertjax.core import registry
from bertjax.core.batch import Batch
from bertjax.core.run_config import ConfigSource, RunConfig, read_run_config
from bertjax.core.schema import Params, flatten
from bertjax.core.task import Dataset, Readout
from bertjax.data import vocabulary
from bertjax.data.corpus.cells import ran_lines_together
from bertjax.data.corpus.prepare import with_corpus_vocabulary, with_saved_vocabulary
from bertjax.data.ragged import digest
from bertjax.data.stream import Shortfall, Stream
from bertjax.inference.model import Model
from bertjax.parallel import cluster, cpu, hosts, preemption, transfer
from bertjax.parallel.devices import devices
from bertjax.parallel.mesh import describe, grid_for, make_mesh
from bertjax.tasks.stored import store_task
from bertjax.training import overlap
from bertjax.training.best import Best
from bertjax.training.build import Setup
from bertjax.training.callbacks import Callback, Callbacks
from bertjax.training.checkpoint_folder import complete_steps
from bertjax.training.checkpoints import Checkpoints, Progress
from bertjax.training.claiming import check_output, claim_output
from bertjax.training.loop import Loop
from bertjax.training.optimizer import report_unused_keys
from bertjax.training.outcome import Outcome, Trained, needs_readout, save
from bertjax.training.output import holding
from bertjax.training.rehearsal import rehearsed
from bertjax.training.reporting import FileReporter, Reporter
from bertjax.training.run_record import changes_between, describe_run, is_of_first_release, keeps_lines_apart, refusal
from bertjax.training.step import Step, TrainState
from bertjax.training.stored_state import to_arrays
from bertjax.training.trainer import Trainer
from bertjax.training.written import REPORT, RESULTS

# Hosts may reach the same files by different paths, so their content is compared instead.
_OWN_TO_A_HOST = ("cluster.", "output", "data.train", "data.eval", "data.corpus", "data.queries")
_LENGTHS = {"train.steps", "train.patience"}
_CHOICE_OF_BEST = {"train.best_by", "train.patience"}


@one_call()
def train(
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
) -> Model:
    """Pretrain or fine-tune. Run again with the same `output`, it resumes, unless `overwrite` is set.

    Args:
        config: A TOML file or a mapping.
        overrides: Dotted keys on top of it.
        optimizer: Any Optax transformation. It replaces the config's, with its schedule, decay and clipping.
        callbacks: Each is called with every `Event`, on every host. One that returns True ends the run at that step.

    Returns:
        The trained model, which is also saved in `OUTPUT/model`.

    Examples:
        >>> run = {"task": "classify", "model": folder, "output": "run", "train.steps": 9, "train.log_every": 1}
        >>> data = {"data.train": [("my card", "card"), ("a refund", "refund")]}
        >>> bertjax.train(run, data, optimizer=optax.lion(1e-4), callbacks=[lambda event: event.step == 2]).labels
        ('card', 'refund')
    """
    if not (optimizer is None or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise BertjaxError(f"optimizer must be an Optax transformation, as optax.lion(1e-5) is, not {optimizer!r:.60}")
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise BertjaxError("callbacks must be a list of functions that take one event")
    return run_training(read_run_config(config, overrides), optimizer, callbacks).model


def run_training(
    run: RunConfig, optimizer: optax.GradientTransformation | None = None, callbacks: Sequence[Callback] = ()
) -> Trained:
    if not run.output:
        raise BertjaxError("output is not set; give a folder for the model, checkpoints and metrics")
    if run.train.best_metric and not (run.data.eval or run.data.eval_share):
        raise BertjaxError("train.best_by and train.patience compare evaluations; set data.eval or data.eval_share")
    output = storage.as_path(run.output)
    with preemption.deferring_interrupts(), cluster.joined(run.cluster):
        preemption.check_interrupt()
        report_unused_keys(run, is_given=optimizer is not None)
        hosts.from_leader("looking at the output folder", lambda: check_output(run, output))
        job = _Job.read(run, output, optimizer)
        preemption.check_interrupt()
        with holding(output) as check_lock:
            hosts.from_leader("claiming the output folder", lambda: claim_output(run, output))
            outcome = job.train(check_lock, Callbacks(callbacks))
            setup = rehearsed(job.setup, job.data, job.trainer, optimizer, outcome.results["train"])
            return save(outcome, run, setup, job.held_out, output)


@dataclasses.dataclass(frozen=True)
class _Job:
    run: RunConfig
    output: Path
    setup: Setup
    data: Dataset
    held_out: Dataset | None
    trainer: Trainer
    batch_at: Callable[[int], Batch]
    readout: Readout = dataclasses.field(default_factory=dict)
    """Of the latest evaluation"""

    @classmethod
    def read(cls, run: RunConfig, output: Path, optimizer: optax.GradientTransformation | None) -> "_Job":
        mesh, train = make_mesh(devices(run.compute.device), run.train.shards), run.train
        if jax.process_count() > 1:
            values = run.dotted()
            hosts.check_same({key: value for key, value in values.items() if not key.startswith(_OWN_TO_A_HOST)})
        with hosts.together("reading the model and the data"):
            resumes = not run.overwrite and bool(complete_steps(output / "checkpoints"))
            given = with_saved_vocabulary(run, output / "checkpoints") if resumes else run
            setup = Setup.read(with_corpus_vocabulary(given))
            if resumes and is_of_first_release(output / "checkpoints"):
                setup = _as_it_began(setup)
            if resumes and run.task == "pretrain" and not keeps_lines_apart(output / "checkpoints"):
                setup = _with_lines_as_it_began(setup)
            preemption.check_interrupt()
            data, held_out = setup.training_data(), setup.evaluation_data()
            steps, searched = setup.steps(data), setup.judged_corpus
            batch_at = data.stream(train.seed, train.batch_size, steps, grid_for(mesh, train.accumulation))
            trainer = setup.trainer(batch_at(0).token_ids.shape[1], steps, mesh, optimizer, batch_at, data)
        if jax.process_count() > 1:
            contents = {"data.train": data.fingerprint(), "data.eval": held_out and held_out.fingerprint()}
            contents |= {"data.corpus": searched.fingerprint()} if searched else {}
            hosts.check_same(contents | {"model": digest(*jax.tree.leaves(setup.start.params))})
        compute = trainer.bert.compute
        status(f"devices: {describe(mesh)}; {compute.dtype}, {compute.attention} attention, {train.parallel}")
        if isinstance(batch_at, Stream) and batch_at.shortfall:
            _report_shortfall(batch_at.shortfall, mesh.size, train.accumulation)
        return cls(run, output, setup, data, held_out, trainer, batch_at)

    def train(self, check_lock: Callable[[], None], callbacks: Callbacks) -> Outcome:
        train, trainer, steps = self.run.train, self.trainer, self.setup.steps(self.data)
        eval_every = train.eval_every or (self.data.steps_in(1, train.batch_size) if train.best_metric else 0)
        evaluate, like = self._evaluate if self.held_out else None, trainer.abstract_state()
        with closing(self._open_checkpoints(steps, like)) as checkpoints:
            state, progress = checkpoints.resume(like) or (trainer.step.init(self.setup.initial_params()), Progress())
            progress = progress if train.best_metric else progress._replace(best=Best())
            start = checkpoints.latest
            steps = start if progress.best.has_outlasted(train.patience) else steps
            if start:
                self._announce(checkpoints, steps - start, progress)
            preemption.check_interrupt()
            logged = start - bool(progress.unlogged)
            reporter = FileReporter(self.output, logged, steps) if hosts.is_leader() else Reporter()
            with closing(reporter), cpu.reusing_memory(trainer.mesh), preemption.watching():
                loop = Loop(trainer, checkpoints, reporter, evaluate, eval_every, check_lock, callbacks)
                state, figures = loop.run(state, progress, self.batch_at, steps)
                checkpoints.finish()
            reached, best = int(state.step), loop.best
            if best.step not in (0, reached):
                state = _best_state(checkpoints, best.step, like)
        if best.step:
            status(f"stopped at step {reached}; keeping step {best.step}, the best by {train.best_metric}")
            figures["best_step"] = best.step
        evaluation = best.evaluation or loop.evaluation or (evaluate(state.params) if evaluate else {})
        is_stale = not (self.readout and best.step in (0, reached))  # it must be of the model that is kept
        if evaluate and is_stale and needs_readout(self.setup) and not self._has_outcome(reached):
            evaluate(state.params)
        summary = {"steps": reached, "resumed_from": start, "loss": reporter.last.get("loss")} | self.data.summary()
        results = {"train": summary | figures, "eval": evaluation}
        results |= overlap.describe(self.setup, self.data, self.held_out, state.params, trainer.mesh)
        return Outcome(transfer.fetch(state.params, trainer.mesh), results, self.readout or None)

    def _announce(self, checkpoints: Checkpoints, steps_left: int, progress: Progress) -> None:
        """Say what a run that has a checkpoint will do. A finished one may only be repeated or lengthened."""
        start, earlier, now = checkpoints.latest, checkpoints.saved_description(), checkpoints.description
        changes = changes_between(earlier, now)
        is_longer = any((now[key] or math.inf) > (earlier[key] or math.inf) for key in changes.keys() & _LENGTHS)
        has_ended = hosts.from_leader("reading the results", self._last_step) == start
        is_cut_short = changes.keys() == {"train.steps"} and now["train.steps"] == start
        takes_last = not has_ended and now["train.best_by"] is None and changes.keys() <= _CHOICE_OF_BEST
        may_change = (is_longer or not has_ended) if steps_left > 0 else (is_cut_short or takes_last)
        if changes and not may_change:
            problem = f"{self.output} holds a run that reached step {start} with other settings"
            raise refusal(problem, changes.values())
        if changes:
            notice(f"resuming with changes to {'; '.join(changes.values())}")
        if steps_left > 0 or progress.unlogged:
            status(f"resuming from step {start}")
        else:
            notice(f"{self.output} has already reached step {start}; set overwrite=true to train afresh")

    def _has_outcome(self, step: int) -> bool:
        """Whether an earlier attempt has already made all that the readout is for."""
        is_written = hosts.from_leader("reading", lambda: self._last_step() == step and (self.output / REPORT).exists())
        return is_written and not getattr(self.setup.task, "tune_thresholds", False)

    def _last_step(self) -> int | None:
        """Where a run in this folder last ended, which a callback may have decided."""
        with suppress(BertjaxError, LookupError, TypeError):
            return read_json(self.output / RESULTS)["train"]["steps"]
        return None

    def _evaluate(self, params: Params) -> dict[str, float]:
        assert self.held_out is not None
        kept = self.readout if needs_readout(self.setup) else None
        return self.setup.evaluate(params, self.held_out, self.trainer.mesh, kept)

    def _open_checkpoints(self, steps: int, like: TrainState) -> Checkpoints:
        folder, featurizer = self.output / "checkpoints", self.setup.featurizer
        fingerprints = self.data.fingerprint(), self.held_out.fingerprint() if self.held_out else None
        description = describe_run(self.run, featurizer.config, steps, *fingerprints)
        if self.setup.judged_corpus and self.run.train.best_metric:
            description["data.fingerprint_of_corpus"] = self.setup.judged_corpus.fingerprint()
        if labels := getattr(self.setup.task, "labels", ()):  # the data's fingerprint has only their numbers
            description["data.fingerprint_of_labels"] = zlib.crc32(json.dumps(labels, default=repr).encode())
        if self.setup.task.name not in registry.BUILT_IN:
            description |= settings.dotted({"task": json.loads(json.dumps(store_task(self.setup.task)))})
        if self.trainer.step.schedule is None:  # an optimizer that was passed in is known only by its state
            shapes = {name: x.shape for name, x in flatten(to_arrays(like._replace(params={}))).items()}
            description |= {"train.optimizer": "passed in", "train.optimizer_state": zlib.crc32(str(shapes).encode())}
            description[f"train.update_rule in JAX {jax.__version__}"] = _digest_of_update(self.trainer.step, like)
        sources = self.setup.start.params, self.setup.teacher and self.setup.teacher.params
        description["model.fingerprint"] = digest(*map(np.asarray, jax.tree.leaves(sources)))
        fixed = flatten({"encoder": self.setup.start.params["encoder"]}) if self.setup.lora else None
        checkpoints = Checkpoints(folder, self.run.train.keep_checkpoints, description, fixed)
        if hosts.is_leader() and not checkpoints.latest:
            is_fresh = not (self.setup.start.params or self.setup.teacher or self.run.tokenizer.source)
            if is_fresh and featurizer.tokenizer.vocab_size == featurizer.config.vocab_size:
                vocabulary.write(folder, featurizer.tokenizer)
            else:
                vocabulary.remove(folder)
        return checkpoints


def _best_state(checkpoints: Checkpoints, step: int, like: TrainState) -> TrainState:
    try:
        return checkpoints.restore(step, like)[0]
    except BertjaxError as error:
        raise BertjaxError(
            f"{error}, and it had the best model; a model that the run has saved stays as it is. If there is none, "
            "run again without train.best_by and train.patience to keep the last one, or set overwrite=true"
        ) from None


def _report_shortfall(shortfall: Shortfall, devices: int, accumulation: int) -> None:
    examples, room, setting = shortfall
    pieces = f" in {accumulation} microbatches" if accumulation > 1 else ""
    problem = f"a batch of {examples} is too small to fill {devices} devices{pieces}, where about {room} examples fit"
    remedy = f"{setting} would fill them" if setting else "the data has too few for that, and fewer devices would do"
    notice(f"{problem}; {remedy}")


def _as_it_began(setup: Setup) -> Setup:
    """A run of the first release goes on with its texts tokenized as they were, and with its loss."""
    run: Any = setup.run  # whose tasks' sections are added at run time
    run = dataclasses.replace(run, corpus=dataclasses.replace(run.corpus, line_breaks=False))
    if setup.start.pooling.prompts:
        notice("this run began without the model's prompts, so it goes on without them")
        run = dataclasses.replace(run, embed=run.embed.without_prompts())
        setup = Setup.read(run)
    if setup.task.name == "embed" and run.train.accumulation > 1:
        if (together := run.train.batch_size // run.train.accumulation) < 2:
            raise BertjaxError(
                "this run contrasts within microbatches, which need two examples; lower train.accumulation"
            )
        notice(f"this run is of the first release, so it goes on contrasting within microbatches of {together}")
    return dataclasses.replace(setup, run=run, contrasts_microbatches=True)


def _with_lines_as_it_began(setup: Setup) -> Setup:
    """Other tokens would move every row, so the run could not go on."""
    if not ran_lines_together(setup.featurizer.tokenizer):
        return setup
    notice("this run began with nothing between a document's lines, so it goes on that way; a new run keeps them apart")
    run: Any = setup.run
    corpus = dataclasses.replace(run.corpus, line_breaks=False)
    return dataclasses.replace(setup, run=dataclasses.replace(run, corpus=corpus))


def _digest_of_update(step: Step, like: TrainState) -> int:
    """An optimizer's settings are hidden in closures, and show as the constants of its traced update."""
    optimizer = optax.with_extra_args_support(step.optimizer)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), step._trainable(like.params))
    traced = jax.make_jaxpr(lambda tree: optimizer.update(tree, optimizer.init(tree), tree, value=1.0))(shapes)
    return zlib.crc32(re.sub(r"0x\w+", "", f"{traced}{traced.consts}").encode())
