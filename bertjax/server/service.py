"""A model, as the programs that the server runs and the work that a request makes for them."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.storage import as_path, is_remote
from bertjax.core import prompts
from bertjax.core.data_config import DataConfig, Listed
from bertjax.core.schema import widths
from bertjax.core.task import Featurizer, Readout, Record
from bertjax.core.tokenizer import Side, Text, Tokenizer
from bertjax.data.sequences import Sequences
from bertjax.data.windows import Windows
from bertjax.inference import columns
from bertjax.inference.model import Model
from bertjax.inference.overrides import describe_task
from bertjax.retrieval.faq.encoder import faq_task
from bertjax.retrieval.faq.index import FaqIndex
from bertjax.retrieval.faq.pipeline import FaqPipeline
from bertjax.server.batcher import Program
from bertjax.server.counting import Input, check_size
from bertjax.server.limits import BACKEND, Limits, Refusal
from bertjax.tasks.base import Task, strings_in
from bertjax.tasks.classify import Classify
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.output import Output
from bertjax.tasks.regress import Regress
from bertjax.tasks.rerank import Rerank

_EMBEDDERS = "embed", "faq", "pretrain"
MERGING_WINDOWS = Classify | Multilabel | Regress
"""The tasks that give one answer for all the windows of a long text"""
_TEXTS_AN_INPUT = 8  # options or masks, on average. Each becomes a sequence with a copy of its context.


class Work(NamedTuple):
    program: Program
    sequences: Sequences
    answer: Callable[[Readout], Any]
    is_quick: bool = False
    """Whether `answer` takes less time than handing it to another thread would"""


def cut_marks(sequences: Sequences) -> list[dict[str, bool]]:
    """What to add to each input's answer, so that one that was cut says so."""
    were_cut = np.zeros(len(sequences.lengths), bool) if sequences.was_cut is None else sequences.was_cut
    return [{"truncated": True} if was_cut else {} for was_cut in were_cut.tolist()]


class Service:
    def __init__(
        self,
        model: Model,
        source: str,
        limits: Limits = Limits(),
        index: FaqIndex | None = None,
        shows_examples: bool = False,
    ) -> None:
        self.model = model
        self.name = _public_name(source)
        self.limits = limits
        self.index = index
        self.shows_examples = shows_examples
        self.featurizer = model.featurizer()
        self.max_length = max(self.featurizer.max_length, index._predictor.featurizer.max_length if index else 0)
        self.programs: dict[str, Program] = {}
        self.pipeline: FaqPipeline | None = None
        task = model.checked_task() if model.task or model.unknown_task else None
        if task is None or task.name in _EMBEDDERS:
            self._add("embed", Output.embedding(self.model.params), self._sample(), normalize=False)
        if task and task.name != "faq":
            self._add("predict", task, self._sample_for(task))
        if task and "classifier" in widths(task.heads):
            self._add("logits", Output.logits(task), self._sample())
        if index or "embed" in self.programs:
            self._add_faq()

    def program(self, name: str, route: str) -> Program:
        if name not in self.programs:
            others = "/embed" if "embed" in self.programs else "/v1/predict"
            raise Refusal(BACKEND, f"{route} does not suit {describe_task(self.model.task)}; use {others}")
        return self.programs[name]

    def encode(self, texts: Sequence[Text], side: Side | None = None, prompt: str = "") -> Sequences:
        """One sequence for each text, which is cut if it is long."""
        self.check_size([Input(list(strings_in(text)), self.featurizer.max_length) for text in texts])
        return Sequences.encode(_as_records(texts), self._cutting(side), prompts=[prompt])

    def encode_as_predict_does(self, texts: Sequence[Text]) -> Sequences:
        """For the classifier's logits. A long text may have several windows."""
        task = self.model.task
        if isinstance(task, Rerank) or not isinstance(task, MERGING_WINDOWS):
            return self.encode(texts)
        return self._featurize(_as_records(texts))

    def check_size(self, inputs: Sequence[Input]) -> None:
        check_size(inputs, self.featurizer.tokenizer, self.limits)

    def prompt(self, name: str | None) -> str:
        """A name only: any other word would be joined to the texts."""
        known = dict.fromkeys([*dict(self.model.pooling.prompts), *prompts.ROLES])
        if name is not None and name not in known:
            raise BertjaxError(f"the model has no prompt called {name!r:.60}; it has {', '.join(known)}")
        return prompts.text_of(self.model.pooling, name)

    def predict(self, inputs: Sequence[Any]) -> Work:
        program, mask = self.program("predict", "/v1/predict"), self.featurizer.tokenizer.special.mask
        self.limits.check_inputs(len(inputs))
        records = self._records(inputs)
        pieces = sum(max(text.count(mask), 1) for record in records for text in strings_in(record.text))
        self.limits.check_inputs(pieces // _TEXTS_AN_INPUT, f"times {_TEXTS_AN_INPUT} options or masks")
        data = self._featurize(records)
        return Work(program, data, lambda readout: list(program.predictor.decode(readout, data)))

    def warm_up(self) -> None:
        """What runs after the encoder: an index's fit, and a trained FAQ head."""
        if self.index:
            self.index._selection(self.index._set)
            self.index._threshold_of(self.index._set)  # its notice is for the operator, and requests are quiet
        if self.pipeline and self.pipeline.preprocessor._task.network in ("relation", "mgimn"):
            keys = self.pipeline.preprocessor._keys
            example = {keys.text_in_support_set: "a", keys.label_in_support_set: "a"}
            self.pipeline({keys.query_set: ["a"], keys.support_set: [example]})

    def _featurize(self, records: Sequence[Record]) -> Sequences:
        self.check_size([one for record in records for one in self._inputs_of(record.text)])
        return self.programs["predict"].task.featurize(records, self.featurizer)

    def _inputs_of(self, text: Any) -> Iterator[Input]:
        """What the model's task will make of a record's text, as far as its size goes."""
        program = self.programs["predict"]
        strings = list(strings_in(text))
        limit = self.featurizer.max_length
        reads_whole = isinstance(program.task, MERGING_WINDOWS) and self.featurizer.long_texts == "windows"
        if isinstance(program.sample, Windows) or (reads_whole and isinstance(text, str)):
            yield Input(strings, None)
        elif program.task.name == "choice":
            yield from (Input((text.context, option), limit) for option in text.options)
        elif program.sample.masked_offsets is not None:
            yield Input(
                strings, limit, copies=sum(one.count(self.featurizer.tokenizer.special.mask) for one in strings)
            )
        else:
            yield Input(strings, limit)

    def _add(self, name: str, task: Task, sample: Sequences, **pooling: Any) -> None:
        """Add a program. Two names for the same readout share one, so that their requests share batches."""
        predictor = self.model.predictor(task).with_pooling(**pooling).without_spare_tokens()
        for program in self.programs.values():
            if program.task == task and program.predictor.featurizer.pooling == predictor.featurizer.pooling:
                self.programs[name] = program
                return
        self.programs[name] = Program(predictor, sample.take(np.arange(1)))

    def _add_faq(self) -> None:
        self.pipeline = FaqPipeline(self.model)
        task = faq_task(self.model)
        is_plain = not task.attention_pooling and task.network != "relation"
        self._add("faq", Output.embedding(self.model.params) if is_plain else task, self._sample(), normalize=False)
        if task.network == "mgimn":
            tokens = dataclasses.replace(self._sample(), reads_tokens=True)
            self._add("tokens", Output("last_hidden_state"), tokens, normalize=False)

    def _sample(self) -> Sequences:
        return self.encode(["a"])

    def _sample_for(self, task: Task) -> Sequences:
        text = self.featurizer.tokenizer.special.mask
        for sample in text, (text, text), {"context": text, "options": ["a", "b"]}:
            with suppress(BertjaxError):
                return task.featurize(self._records([sample]), self.featurizer)
        raise BertjaxError(f"the task {task.name!r} takes neither a text nor a pair, so it cannot be compiled ahead")

    def _records(self, inputs: Sequence[Any]) -> list[Record]:
        with columns.reading(
            self.model.checked_task(), [Listed(inputs)], DataConfig(), self.model.data_keys
        ) as records:
            return list(records)

    def _cutting(self, side: Side | None) -> Featurizer:
        own = self.featurizer.tokenizer
        if side in (None, own.truncation_side):
            return self.featurizer
        return dataclasses.replace(self.featurizer, tokenizer=Tokenizer(own.backend, own.special, side))


def _as_records(texts: Sequence[Text]) -> list[Record]:
    return [Record(text, None, f"input {at}") for at, text in enumerate(texts)]


def _public_name(source: str) -> str:
    """A Hub name as it is. Of a path only the last part, as the rest tells of the machine and its users."""
    path = as_path(source)
    if is_remote(source):
        return path.name
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.exists()
    return source if is_hub_name else Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its own name)
