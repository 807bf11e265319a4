"""Extractive question answering: the answer is a span of the context, or there is none."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bertjax.base.notices import notice
from bertjax.core.batch import Array, Batch
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Head, Params
from bertjax.core.task import Featurizer, Readout, Record
from bertjax.data.sequences import Sequences
from bertjax.data.windows import Windows, tokenize, trimmed
from bertjax.nn.outputs import Outputs
from bertjax.readers.span_records import read_questions
from bertjax.tasks import metrics
from bertjax.tasks.base import Task, each_example, made_up
from bertjax.tasks.config import SpanConfig
from bertjax.tasks.losses import IMPOSSIBLE, cross_entropy


@dataclass(frozen=True)
class Span(SpanConfig, Task):
    name: ClassVar[str] = "span"
    shares_heads: ClassVar[bool] = True
    fields_after_tokenizing: ClassVar[tuple[str, ...]] = ("max_answer", "no_answer", "no_answer_margin")

    @classmethod
    def for_run(cls, run: RunConfig, previous: Self) -> Self:
        task = cls(**vars(run.span))
        return task._suited_to(each_example(task, run.data.train, run.data))

    @classmethod
    def stand_in(cls, run: RunConfig, featurizer: Featurizer) -> tuple[Self, Sequences]:
        count = run.train.batch_size
        return cls(), made_up(count, featurizer, targets={"answer": np.zeros((count, 2), np.int32)})

    @property
    def heads(self) -> tuple[Head, ...]:
        return (Head("span"),)

    def read(self, files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
        return read_questions(files, data, labelled=labelled)

    def example_texts(self, record: Record) -> Sequence[str]:
        return [record.text.question, record.text.context]

    def split_key(self, record: Record) -> Sequence[str]:
        """Keep the questions about one passage on one side."""
        return [record.text.context]

    def featurize(self, records: Sequence[Record], featurizer: Featurizer) -> Windows:
        passages = tokenize(((record.text.question.strip(), record.text.context) for record in records), featurizer)
        return Windows.cut(records, list(passages), featurizer, self.overlap)

    def with_targets(self, dataset: Windows) -> Windows:
        """The first answer's first and last token in each window that holds it all, and elsewhere the first token."""
        targets, unseen = [], []
        for index, (record, passage) in enumerate(zip(dataset.records, dataset.passages, strict=True)):
            first = last = -1
            if record.label:
                text, start = record.label[0]
                start, end = trimmed(record.text.context, start, start + len(text))
                first = int(np.searchsorted(passage.spans[:, 1], start, "right"))
                last = int(np.searchsorted(passage.spans[:, 0], end)) - 1
            own = [
                np.array([first, last]) - part.start + len(passage.before)
                if part.start <= first <= last < part.stop
                else np.zeros(2)
                for _, _, part in dataset.windows_of(index)
            ]
            targets += own
            if record.label and not np.any(own):
                unseen.append(record.origin)
        if unseen:
            notice(f"{len(unseen)} answers lie whole in no window, the first at {unseen[0]}; raise span.overlap")
        return dataclasses.replace(dataset, targets={"answer": np.array(targets, np.int32)})

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        """The softmax is over each sequence's own tokens."""
        is_own = batch.sequence_ids[:, None, None] == jnp.arange(1, batch.starts.shape[1] + 1)[:, None, None]
        logits = jnp.where(is_own, jnp.stack([outputs.start_logits, outputs.end_logits], 1)[:, None], IMPOSSIBLE)
        return {"answer": cross_entropy(logits, batch.starts[..., None] + batch.targets["answer"]).mean(-1)}

    def readout(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        return {"start": outputs.start_logits, "end": outputs.end_logits}

    def metrics(self, readout: Readout, dataset: Windows) -> dict[str, float]:
        task = self._suited_to(dataset.records)
        predicted = [task._answer(readout, dataset, index)["answer"] for index in range(len(dataset.records))]
        return metrics.answering(predicted, [[answer.text for answer in record.label] for record in dataset.records])

    def decode(self, readout: Readout, dataset: Windows, featurizer: Featurizer) -> Iterator[dict[str, Any]]:
        for index, record in enumerate(dataset.records):
            yield ({} if record.text.id is None else {"id": record.text.id}) | self._answer(readout, dataset, index)

    def _suited_to(self, records: Iterable[Record]) -> Self:
        if self.no_answer is not None:
            return self
        return dataclasses.replace(self, no_answer=not all(record.label for record in records))

    def _answer(self, readout: Readout, dataset: Windows, record: int) -> dict[str, Any]:
        """The span with the highest start + end logit in any window. Its score is its probability in that window."""
        spans, nulls = [], []
        for tokens, body, part in dataset.windows_of(record):
            starts, ends = readout["start"], readout["end"]
            total = np.logaddexp.reduce(starts[tokens]) + np.logaddexp.reduce(ends[tokens])
            nulls.append((starts[tokens.start] + ends[tokens.start], total))
            if body.stop > body.start:
                reach = min(self.max_answer, body.stop - body.start)
                padded = np.pad(ends[body], (0, reach - 1), constant_values=-np.inf)
                logits = starts[body, None] + sliding_window_view(padded, reach)
                first, more = divmod(int(logits.argmax()), reach)
                spans.append((logits.max(), total, part.start + first, more))
        null, total = min(nulls)  # a window that holds the answer outvotes those that do not
        best = max(spans, key=lambda span: span[0], default=None)
        if best is None or (self.no_answer and null - best[0] > self.no_answer_margin):
            return {"answer": "", "start": None, "end": None, "score": float(np.exp(null - total))}
        logit, total, first, more = best
        context, characters = dataset.records[record].text.context, dataset.passages[record].spans
        start, end = trimmed(context, int(characters[first, 0]), int(characters[first + more, 1]))
        return {"answer": context[start:end], "start": start, "end": end, "score": float(np.exp(logit - total))}
