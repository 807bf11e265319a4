"""Tuning an encoder, and the heads that compare texts, to tell labels apart by a few examples of each."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice
from bertjax.base.settings import Natural
from bertjax.core import prompts
from bertjax.core.batch import Array, Batch
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import ATTENTION_POOLING, MGIMN, RELATION, Head, Params
from bertjax.core.task import Featurizer, Readout, Record
from bertjax.data.ragged import ranges
from bertjax.data.sequences import Sequences
from bertjax.formats.modelscope import RequestConfig
from bertjax.nn.outputs import Outputs
from bertjax.nn.pooling import pool
from bertjax.retrieval.faq import losses, ranking, rehearsals, selection
from bertjax.retrieval.faq.config import FaqConfig
from bertjax.retrieval.faq.episodes import Episodes, EpisodeShape
from bertjax.retrieval.faq.heads import AttentionPooling
from bertjax.retrieval.faq.held_out import HeldOut
from bertjax.retrieval.faq.support_sets import (
    names_as_examples,
    read_questions,
    with_labels_respelled,
    without_conflicts,
)
from bertjax.tasks.base import Finished, Task, synthetic_examples
from bertjax.tasks.embed import with_cosine

_INHERITED = ("network", "attention_pooling", "projection", *vars(RequestConfig()))


@dataclass(frozen=True)
class Faq(FaqConfig, Task):
    name: ClassVar[str] = "faq"
    is_embedder: ClassVar[bool] = True
    needs_support_set: ClassVar[bool] = True
    shares_heads: ClassVar[bool] = True
    draws_own_batches: ClassVar[bool] = True
    drops_sep: bool = False
    """If so, a long text is cut by plain slicing, as a model from ModelScope expects."""
    projection: Natural = 0
    """The checkpoint's dense layer after pooling has this width, or 0 if there is none."""
    tuned_on: str = dataclasses.field(default="", repr=False)
    held_out: str = dataclasses.field(default="", repr=False)
    """These two are `tuning_record`, as it is stored."""

    @classmethod
    def adapt_checkpoint(cls, checkpoint: Checkpoint) -> Checkpoint:
        return with_cosine(super().adapt_checkpoint(checkpoint), cls.name)

    @classmethod
    def for_run(cls, run: RunConfig, previous: Self) -> Self:
        examples = without_conflicts(cls().examples(run.data.train, run.data), quietly=True)
        sizes = Counter(record.label for record in examples)
        if len(sizes) < 2:
            labels = f"only {some(sizes)}" if sizes else "none whose texts are its own"
            raise BertjaxError(f"tuning needs two labels or more to tell apart, and data.train has {labels}")
        if max(sizes.values()) < 2:
            raise BertjaxError("tuning needs a label with two different examples; `bertjax faq` works untuned with one")
        return cls._settled(run, previous, len(sizes))

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Any]:
        task = cls._settled(run, cls(), labels=run.faq.ways or run.train.batch_size)
        classes = np.arange(task._shape.ways).repeat(task.shots + task.queries)
        return task, Episodes(
            synthetic_examples(len(classes), featurizer), classes, task._shape, task.loss == "contrastive"
        )

    @classmethod
    def _settled(cls, run: RunConfig, previous: "Faq", labels: int) -> Self:
        """Return the task of the run's keys. Those that it leaves open come from the checkpoint and the data."""
        inherited = {key: getattr(previous, key) for key in _INHERITED}
        task = cls(**inherited | run.given_in("faq"))
        network = task.network or "cosine"
        loss = task.loss or ("contrastive" if network == "cosine" else "episodes")
        per_label = task.shots + task.queries
        ways = min(task.ways or run.train.batch_size // per_label, labels)
        if ways < 2:
            raise BertjaxError(f"a step needs two labels; raise faq.ways to 2, or train.batch_size to {2 * per_label}")
        task = dataclasses.replace(task, network=network, loss=loss, ways=ways)
        if task.loss == "contrastive" and network != "cosine":
            raise BertjaxError(f"the contrastive loss would not train the {network} head; set faq.loss=episodes")
        if run.train.accumulation > 1:
            raise BertjaxError(
                "the faq loss compares all the examples of a step, so train.accumulation must be 1; "
                "to save memory, set compute.remat=true or lower faq.ways"
            )
        if run.train.freeze_encoder and not task.heads:
            raise BertjaxError("train.freeze_encoder leaves the cosine network nothing to train; see faq.network")
        return task

    @property
    def heads(self) -> tuple[Head, ...]:
        wanted = {
            ATTENTION_POOLING: self.attention_pooling,
            MGIMN: self.network == "mgimn",
            Head("projection", self.projection): self.projection,
            RELATION: self.network == "relation",
        }
        return tuple(head for head, is_wanted in wanted.items() if is_wanted)

    @property
    def is_tuned(self) -> bool:
        """Whether bertjax trained the model, which is what settles `ways`."""
        return self.ways is not None

    @property
    def tuning_record(self) -> HeldOut:
        """The record is empty if the model is not tuned, or if an earlier release tuned it."""
        return HeldOut.decode(self.tuned_on, self.held_out)

    def finish(self, finished: Finished) -> Self:
        """Record how the examples fare when tuning has not seen them, for an index to set its threshold by."""
        previous = finished.previous
        if previous.is_tuned and not previous.tuned_on:  # it may have seen any of the examples
            return self
        record = rehearsals.measure(finished.train_data, previous.tuning_record, finished.rehearse)
        tuned_on, held_out = record.encode()
        return dataclasses.replace(self, tuned_on=tuned_on, held_out=held_out)

    @property
    def _shape(self) -> EpisodeShape:
        return EpisodeShape(self.ways or 0, self.shots, self.queries)

    def read(self, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
        return read_questions(files, data, labelled=labelled)

    def examples(self, files: Inputs, data: DataConfig) -> list[Record]:
        return with_labels_respelled(super().examples(files, data))

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Sequences:
        default = [prompts.text_of(featurizer.pooling)]
        if not self.drops_sep:
            return Sequences.encode(records, featurizer, prompts=default)
        limit = featurizer.max_length
        whole = Sequences.encode(records, dataclasses.replace(featurizer, max_length=limit + 1), prompts=default)
        lengths = np.minimum(whole.lengths, limit)
        kept = ranges(whole.offsets[:-1], lengths)
        was_cut = whole.lengths > limit
        return dataclasses.replace(
            whole,
            token_ids=whole.token_ids[kept],
            type_ids=whole.type_ids[kept],
            lengths=lengths,
            truncated=int(was_cut.sum()),
            was_cut=was_cut,
        )

    def dataset(self, files: Inputs, run: RunConfig, featurizer: Featurizer) -> Any:
        records = without_conflicts(self.examples(files, run.data))
        if self.label_names:
            records += names_as_examples(records)
        return self._episodes([], records, featurizer)

    def eval_dataset(self, files: Inputs, train_files: Inputs, run: RunConfig, featurizer: Featurizer) -> Any:
        """Put the held-out questions after those of `data.train`, which they are ranked against."""
        if files == train_files:
            return self.dataset(files, run, featurizer)
        records = self.examples(files, run.data)
        if not train_files:
            return self._episodes([], records, featurizer)
        support = self.examples(train_files, run.data)
        records = with_labels_respelled(records, (record.label for record in support))
        _check_known({record.label for record in records}, {record.label for record in support})
        return self._episodes(support, records, featurizer)

    def _episodes(self, support: list[Record], records: list[Record], featurizer: Featurizer) -> Episodes:
        classes = np.unique([record.label for record in support + records], return_inverse=True)[1]
        sequences = self.featurize(support + records, featurizer)
        return Episodes(sequences, classes, self._shape, self.loss == "contrastive", len(support))

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        cells = batch.targets["cell"]
        if self.network == "mgimn":
            tokens = losses.token_table(outputs.last_hidden_state, batch, self._shape)
            return {"faq": losses.by_mgimn(heads, tokens, self.shots).ravel()[cells]}
        vectors = losses.as_table(self.readout(outputs, batch, heads)["vector"], batch, self._shape)
        present = losses.as_table(jnp.ones_like(cells), batch, self._shape) > 0
        if self.network == "relation":
            table = losses.by_relation(heads, vectors, present, self.shots)
        elif self.loss == "episodes":
            table = losses.by_cosine(vectors, present, self.shots, self.temperature)
        else:
            table = losses.contrastive(vectors, present, self.temperature)
        return {"faq": table.ravel()[cells]}

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        hidden = outputs.last_hidden_state
        if self.attention_pooling and self.network != "mgimn":  # MGIMN pools its own features instead
            members = jax.nn.one_hot(batch.sequence_ids - 1, batch.starts.shape[1], dtype=bool, axis=1)
            return {"vector": AttentionPooling().apply({"params": heads["attention_pooling"]}, hidden, members)}
        if self.network == "relation":
            return {"vector": pool(hidden, batch, "mean")}
        return {"vector": outputs.sentence_embedding}

    def metrics(self, readout: Readout, dataset: Episodes) -> dict[str, float]:
        """Return what `FaqIndex` reaches: with the support set if there is one, and else by cross-validation."""
        examples = ranking.Examples(readout["vector"], dataset.classes)
        if not np.isfinite(examples.vectors).all():
            return {"loss": float("nan")}
        if dataset.support:
            support = examples.take(slice(dataset.support))
            queries = examples.take(slice(dataset.support, None))
            splits = [(support, queries)]
        else:
            splits = selection.folds(examples)
        if not splits:
            raise BertjaxError("no label has two examples, so none can be held out; see `bertjax faq --support`")
        return selection.assess(splits, self.temperature, tuned=self.is_tuned)

    def decode(self, readout: Readout, dataset: Any, featurizer: Featurizer) -> NoReturn:
        raise BertjaxError("an faq model ranks the labels of a support set; use `bertjax faq` or bertjax.FaqIndex")


def _check_known(held_out: set[str], known: set[str]) -> None:
    """Compare the held-out labels with those of the support set."""
    if held_out.isdisjoint(known):
        raise BertjaxError(f"no example in data.eval has a label of data.train: they have {some(sorted(held_out))}")
    unseen = sorted(held_out - known)
    if unseen:
        notice(f"data.train has no example of {some(unseen)}, so evaluation leaves those labels out")
