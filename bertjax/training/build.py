"""From a run's config to the model, task and data that it trains."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice, status
from bertjax.core.batch import Batch
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.data_config import Inputs, Parsed
from bertjax.core.initialize import fill_missing, inherited_transform
from bertjax.core.registry import BUILT_IN, TASKS, find_task
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import FlaxHead, Head, Params, flatten, heads_in, unflatten, with_heads
from bertjax.core.task import Dataset, Featurizer, Readout
from bertjax.core.tokenizer import SpecialTokens, wordpiece
from bertjax.data.example_shards import ExampleFolder
from bertjax.data.prepared import Prepared
from bertjax.data.sequences import Sequences
from bertjax.formats.added_tokens import with_tokens
from bertjax.inference.model import Model
from bertjax.inference.predictor import evaluate, report_truncation
from bertjax.inference.runner import Runner
from bertjax.nn.bert import Bert, bert_for, init_flax_heads
from bertjax.parallel.mesh import first_device
from bertjax.readers.collection import holds_pairs
from bertjax.tasks import weighting
from bertjax.tasks.base import Task
from bertjax.tasks.distill import labelling
from bertjax.tasks.distill import losses as taught
from bertjax.tasks.distill.teacher import by_labels, inherited_words, load_teacher, with_tokenizer_of
from bertjax.tasks.embed import Embed
from bertjax.tasks.judged_corpus import JudgedCorpus
from bertjax.tasks.labels import folded
from bertjax.tasks.stored import check_storable, restore_task
from bertjax.training import example_folders as prepared
from bertjax.training import splitting
from bertjax.training.lora import Lora
from bertjax.training.reporting import summarize
from bertjax.training.start import featurizer_for, read_start, with_new_vocabulary
from bertjax.training.trainer import Trainer

_DEFAULT_EPOCHS = 3
_CARRIED = ("pooler", "projection")
_REMEMBERED = ("text", "text_pair", "label", "long_texts")


@dataclass(frozen=True)
class Setup:
    run: RunConfig
    start: Checkpoint
    task: Task
    featurizer: Featurizer
    """Its config has the run's dropout rates, which the saved model does not keep"""
    teacher: Model | None = None
    lora: Lora | None = None
    contrasts_microbatches: bool = False
    """Each by itself, as the first release did"""
    unlabelled: Inputs = ()
    """The entries of `data.train` that only the teacher speaks for. `run` has the others, less what is held out."""
    folders: tuple[ExampleFolder, ...] = ()
    """Where `data.train` is prepared"""
    held_from: Inputs = ()
    """The files that `data.eval_share` was taken from"""

    @classmethod
    def read(cls, run: RunConfig) -> Self:
        kind, model = _task_and_model(run)
        _check_data(run, kind)
        folders, start, teacher = prepared.open_folders(run), read_start(model, run), load_teacher(run)
        unlabelled: Inputs = ()
        if folders:
            run = prepared.with_length_of(folders, run)
        elif teacher:
            labelled, unlabelled = by_labels(kind(), run.data)
            run = dataclasses.replace(run, data=dataclasses.replace(run.data, train=tuple(labelled)))
        task = _task_for(run, kind, start, teacher, folders)
        check_storable(task)
        weighting.check(task, run.train)
        if run.train.freeze_encoder and not task.heads:
            problem = f"train.freeze_encoder leaves nothing to train, as task={task.name} has no head"
            raise BertjaxError(f"{problem}; to train only the top layers, set train.freeze_layers")
        if teacher and kind is not Embed and _labels(task) != _labels(teacher.task):
            raise BertjaxError(f"the data has labels that the teacher lacks; it knows {some(teacher.labels)}")
        if teacher and getattr(task, "windows", False):
            raise BertjaxError(f"a teacher labels whole texts, so distil without {task.name}.windows")
        if getattr(task, "tune_thresholds", False) and not (run.data.eval or run.data.eval_share):
            raise BertjaxError("multilabel.tune_thresholds needs held-out examples; set data.eval or data.eval_share")
        if run.train.keep_start and not start.params:
            raise BertjaxError(f"train.keep_start needs trained weights to go back to, and {run.model} has none")
        if run.lora.rank and not start.params:
            raise BertjaxError(f"lora.rank needs trained weights to adapt, and {run.model} has none")
        if start.tokenizer is None and start.params:
            raise BertjaxError(f"{run.model} has no tokenizer; set tokenizer.source to the one it was trained with")
        if run.lora.rank and run.tokenizer.add_tokens:
            raise BertjaxError("an adapter cannot hold the new rows of tokenizer.add_tokens; train without lora.rank")
        held_from = run.data.train if run.data.eval_share else ()
        if run.data.eval_share or (run.train.batch_by_source and not folders):
            run = dataclasses.replace(run, data=splitting.parsed(task, run.data, run.train.seed))
        if start.tokenizer is None and teacher:
            start = with_tokens(with_tokenizer_of(teacher, start), run.tokenizer.add_tokens)
        elif start.tokenizer is None:
            start = with_tokens(with_new_vocabulary(start, task, run), run.tokenizer.add_tokens)
        lora, featurizer = Lora.for_run(run, start), featurizer_for(start, run)
        setup = cls(run, start, task, featurizer, teacher, lora, False, unlabelled, folders, held_from)
        if teacher and run.distill.match == "vectors" and teacher.embedding_size != (width := setup._width):
            sizes = f"the teacher's have {teacher.embedding_size} numbers and the student's {width}"
            raise BertjaxError(
                f"distill.match=vectors needs vectors of one width, but {sizes}; use distill.match=scores"
            )
        return setup

    @classmethod
    def stand_in(cls, run: RunConfig) -> tuple[Self, Dataset]:
        """The run with made-up data, and a made-up vocabulary of the model's size."""
        kind, model = _task_and_model(run)
        start = read_start(model, run)
        tokens = [*vars(SpecialTokens()).values(), *map(str, range(start.config.vocab_size))]
        vocab = {token: index for index, token in enumerate(tokens[: start.config.vocab_size])}
        featurizer = featurizer_for(dataclasses.replace(start, tokenizer=wordpiece(vocab, lowercase=True)), run)
        task, dataset = kind.stand_in(run, featurizer)
        return cls(run, start, task, featurizer, lora=Lora.for_run(run, start)), dataset

    def training_data(self) -> Dataset:
        if self.folders:
            prepared.check_settings(self.folders, self.shaping())
            return self._reported(
                Prepared(self.folders, self.run.data.pack, self.run.train.batch_by_source), "training"
            )
        dataset = self.examples()
        self._suggest_rerank(dataset)
        return self._reported(self._with_sources(dataset) if self.run.train.batch_by_source else dataset, "training")

    def examples(self) -> Dataset:
        if self.teacher:
            return labelling.dataset(self.task, self.teacher, self.run, self.featurizer, self.unlabelled)
        return self.task.dataset(self.run.data.train, self.run, self.featurizer)

    def shaping(self) -> dict[str, Any]:
        return prepared.shaping(self.run, self.task, self.featurizer, self.teacher)

    @functools.cached_property
    def judged_corpus(self) -> JudgedCorpus | None:
        """What evaluation searches, where its files are judgements."""
        data, files = self.run.data, self.held_from or self.run.data.eval
        if not (data.corpus and (files := [name for name in files if not holds_pairs(name, data)])):
            return None
        only = {one.text[0] for one in self.task.examples(data.eval, data)} if self.held_from else None
        return JudgedCorpus.read(files, data, self.featurizer, self.run.train.best_by, only)

    def evaluation_data(self) -> Dataset | None:
        return self._reported(self.to_score(self.run.data.eval), "evaluation") if self.run.data.eval else None

    def to_score(self, files: Inputs) -> Dataset:
        """Examples as `eval` reads them."""
        featurizer = dataclasses.replace(self.featurizer, long_texts=self.run.data.long_texts or "windows")
        return self.task.dataset(files, self.run, featurizer)

    def trainer(
        self,
        length: int,
        steps: int,
        mesh: Mesh,
        optimizer: optax.GradientTransformation | None = None,
        batch_at: Callable[[int], Batch] | None = None,
        data: Dataset | None = None,
    ) -> Trainer:
        """Its `bert` is for rows of this length. Each batch gets the kernel for its own.

        With `batch_at`, a loss over all microbatches knows how few of their slots can be filled, and skips the rest.
        Class weights are counted in `data`.
        """
        run, task, config = self.run, self.task, self.featurizer.config

        def bert_at(length: int) -> Bert:
            return bert_for(first_device(mesh), length, run.compute, config, task.heads, self.start.pooling)

        losses, compare = weighting.losses_for(task, run.train, data), None
        if isinstance(task, Embed):
            of_vectors: Any = functools.partial(taught.of_vectors, task, run.distill) if self.teacher else task.compare
            if self.teacher:
                losses = lambda outputs, batch, heads: of_vectors(outputs.sentence_embedding, batch)  # noqa: E731
            if run.train.accumulation > 1 and not self.contrasts_microbatches:
                compare = functools.partial(of_vectors, most=getattr(batch_at, "most_sequences", None))
        elif self.teacher:
            losses = functools.partial(taught.of_logits, task.name, losses, run.distill)
        return Trainer(bert_at(length), losses, run.train, steps, mesh, optimizer, bert_at, self.lora, compare)

    def evaluate(self, params: Params, dataset: Dataset, mesh: Mesh, kept: Readout | None = None) -> dict[str, float]:
        """The readout goes into `kept`."""
        runner = Runner(self.featurizer.config, self.run.compute, mesh, self.start.pooling)
        params = self._blended(params)
        scores, readout = evaluate(runner, params, self.task, dataset)
        if kept is not None:
            kept.update(readout)
        return scores | self.judged_corpus.evaluate(runner, params, self.task) if self.judged_corpus else scores

    @property
    def _width(self) -> int:
        return self.start.pooling.width(getattr(self.task, "projection", 0) or self.start.config.hidden_size)

    def _with_sources(self, dataset: Any) -> Sequences:
        """Unlabelled texts count as one more source."""
        sources = [one.items for one in self.run.data.train if isinstance(one, Parsed)]
        numbers = {record.origin: number for number, records in enumerate(sources) for record in records}
        of_records = np.array([numbers.get(record.origin, len(sources)) for record in dataset.records])
        is_a_record = dataset.grouped or dataset.owners is None
        return dataclasses.replace(dataset, sources=of_records if is_a_record else of_records[dataset.owners])

    def _reported(self, dataset: Dataset, role: str) -> Dataset:
        status(f"{role} data: {summarize(dataset.summary())}")
        report_truncation(dataset.summary().get("truncated", 0), f"{role} examples", self.featurizer)
        return dataset

    def _suggest_rerank(self, dataset: Any) -> None:
        """A published reranker's files do not tell it from a regressor."""
        if dict(heads_in(self.start.params)).get("classifier") != 1 or self.teacher:
            return
        if self.task.name == "classify":
            harm = "throws its trained head away"
        elif self.task.name == "regress" and np.isin(dataset.targets["label"], (0, 1)).all():
            harm = "pulls its logits onto 0 and 1"
        else:
            return
        notice(f"if {self.run.model} is a reranker, task={self.task.name} {harm}; use task=rerank")

    def steps(self, dataset: Dataset) -> int:
        train = self.run.train
        return train.steps or max(dataset.steps_in(train.epochs or _DEFAULT_EPOCHS, train.batch_size), 1)

    def initial_params(self) -> Params:
        """The checkpoint's encoder under the task's heads. A head that it lacks, or has for other labels, is fresh."""
        start, train, task = self.start, self.run.train, self.task
        saved, own = start.params.get("heads", {}), init_flax_heads(start.config, task.heads, train.seed)
        is_related = task.name in BUILT_IN or task.name == (start.task or {}).get("name")
        means_the_same = is_related and _labels(restore_task(start, type(task))) == _labels(task)

        def fits(head: Head | FlaxHead) -> bool:
            if isinstance(head, Head):
                return means_the_same or not head.outputs or head.name == "projection"
            shapes = [jax.tree.map(np.shape, heads.get(head.name)) for heads in (saved, own)]
            return means_the_same and shapes[0] == shapes[1]

        kept = with_heads(start.params, tuple(filter(fits, task.heads))) if start.params else {}
        if kept and (fresh := [head.name for head in task.heads if head.name not in kept.get("heads", {})]):
            notice(f"these heads start with fresh weights, as {self.run.model} has none that fit: {some(fresh)}")
        if self.teacher and not kept:
            kept = inherited_words(start, self.teacher)
        kept = kept | {"heads": inherited_transform(saved, start.config, task.heads) | own | kept.get("heads", {})}
        params = fill_missing(kept, start.config, task.heads, train.seed, train.init)
        return unflatten(flatten(params) | self.lora.fresh(train.seed)) if self.lora else params

    def model(self, trained: Params) -> Model:
        """The pooler and an embedder's projection are carried through, so that later tasks still find them."""
        carried = {name: head for name, head in self.start.params.get("heads", {}).items() if name in _CARRIED}
        heads = carried | trained.get("heads", {})
        params = jax.device_put({"encoder": self._blended(trained)["encoder"]} | ({"heads": heads} if heads else {}))
        start, run = self.start, self.run
        limit: int | None = self.featurizer.max_length
        keys = {key: value for key in _REMEMBERED if (value := getattr(run.data, key))}
        if self.task.name == "pretrain" and limit != start.limit:  # a row's length is no limit on texts
            limit, keys = start.max_length, keys | {"max_length": limit}
        model = Model(
            start.config, params, start.tokenizer, self.task, start.pooling, limit, run.compute, data_keys=keys
        )
        return (
            dataclasses.replace(model, adapter=self.lora.adapter(trained, params, run, start)) if self.lora else model
        )

    def _blended(self, trained: Params) -> Params:
        """The encoder with any adapter merged in, moved part of the way back to its start (Wortsman et al. 2022)."""
        trained = self.lora.merged(trained) if self.lora else trained
        if not (share := self.run.train.keep_start):
            return trained
        ends = self.start.params["encoder"], trained["encoder"]
        return trained | {"encoder": jax.tree.map(lambda old, new: new + share * (old - new), *ends)}


def _task_and_model(run: RunConfig) -> tuple[type[Task], str]:
    if run.task is None:
        raise BertjaxError(f"task is not set; choose from {some(TASKS, len(TASKS))}")
    if run.model is None:
        raise BertjaxError("model is not set; give a Hub name, a folder, or a preset from 'tiny' to 'large'")
    return find_task(run.task), run.model


def _check_data(run: RunConfig, kind: type[Task]) -> None:
    if not run.data.train:
        raise BertjaxError("data.train is not set; give the file to train on")
    for key in "train", "corpus", "queries":
        if any(name == "-" or Path(name).is_fifo() for name in map(str, getattr(run.data, key))):
            raise BertjaxError(f"data.{key} cannot be a pipe: training reads it more than once")
    if (run.data.corpus or run.data.queries) and kind is not Embed:
        raise BertjaxError(f"data.corpus and data.queries are for task=embed; task={kind.name} reads only data.train")
    if run.data.eval_share and kind.name == "pretrain":
        raise BertjaxError("data.eval_share splits examples, and pretraining reads running text; set data.eval")
    if run.train.batch_by_source and kind.name in ("pretrain", "faq"):
        raise BertjaxError(f"train.batch_by_source is not for task={kind.name}, which draws its batches in its own way")


def _task_for(
    run: RunConfig, kind: type[Task], start: Checkpoint, teacher: Model | None, folders: Sequence[ExampleFolder]
) -> Task:
    """An embedder's fields never come from its data, nor from its teacher."""
    previous: Any = teacher.task if teacher and kind is not Embed else restore_task(start, kind)
    if kind is Embed or (run.data.train and not folders):
        task = kind.for_run(run, previous)
        if not isinstance(getattr(run, kind.name, None), kind):  # only a user's task has its fields as its keys
            return task
    else:
        task = prepared.task_of(folders, kind) if folders else previous
    return dataclasses.replace(task, **run.given_in(kind.name))


def _labels(task: Task | None) -> object:
    """What the outputs of a task's head stand for. A task without `labels` is taken as a whole."""
    if (labels := getattr(task, "labels", None)) is not None:
        return [folded(label) if isinstance(label, str) else label for label in labels]
    return getattr(task, "projection", task)
