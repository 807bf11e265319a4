"""`bertjax.Model`: an encoder with its heads, tokenizer and task, and what can be asked of it."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import jax
import numpy as np

from bertjax.base.errors import BertjaxError, about
from bertjax.base.notices import one_call
from bertjax.base.storage import PathName, as_path
from bertjax.core import unrun
from bertjax.core.adapter import Adapter
from bertjax.core.batch import Array, Batch
from bertjax.core.checkpoint import Checkpoint, check_pooling, length_limit
from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import ComputeConfig, RunConfig, read_run_config
from bertjax.core.schema import (
    BUILT_IN_HEADS,
    MASKED_LM,
    FlaxHead,
    Heads,
    Params,
    heads_in,
    validate,
    widths,
    with_heads,
)
from bertjax.core.task import Featurizer, Record
from bertjax.core.tokenizer import Text, Tokenizer
from bertjax.data.ragged import round_up
from bertjax.data.sequences import Sequences
from bertjax.formats import guard, native
from bertjax.formats.exports.export import export
from bertjax.inference import columns, predictor
from bertjax.inference.calling import compute_for_call
from bertjax.inference.forward import forward, read_batch
from bertjax.inference.overrides import describe_task, report_unused_in_evaluation, tokenizer_for
from bertjax.inference.runner import Runner
from bertjax.inference.weights import rounded, without_spare_rows
from bertjax.nn.bert import Bert
from bertjax.nn.inputs import PADDED_KEYS
from bertjax.nn.outputs import Outputs
from bertjax.parallel.devices import devices
from bertjax.parallel.mesh import make_mesh
from bertjax.readers.records import records_from
from bertjax.tasks.base import Task
from bertjax.tasks.embed import Embed
from bertjax.tasks.reports.scores import can_report, report_on
from bertjax.tasks.rerank import relevance
from bertjax.tasks.stored import check_storable, choose_task, store_task
from bertjax.tasks.zero_shot import TEMPLATE, ZeroShot


@dataclass(frozen=True, eq=False)
class Model:
    """An encoder, its heads and its tokenizer. It never changes: `dataclasses.replace` gives a changed copy.

    Attributes:
        config: The architecture.
        params: `{"encoder": ..., "heads": {name: ...}}`.
        tokenizer: None for a checkpoint that came without one.
        task: What `predict` and `evaluate` do.

    Examples:
        >>> texts = ["where is my card", ("a card", "a refund")]
        >>> model(**model.tokenize(texts)).pooler_output.shape, model.embed(texts).shape
        ((2, 16), (2, 16))
        >>> batch = model.pack(texts)
        >>> model.apply(model.params, batch).pooler_output[batch.occupied].shape
        (2, 16)
        >>> len(model.predict(["where is my [MASK]"])[0]["masks"])
        1
        >>> model.save("copy")
    """

    config: ModelConfig
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None = field(default=None, repr=False)
    task: Task | None = None
    pooling: Pooling = Pooling()
    max_length: int | None = None
    compute: ComputeConfig = ComputeConfig()
    unknown_task: Mapping[str, Any] | None = field(default=None, repr=False)
    """The stored form of a task that is not registered, so that saving does not lose it"""
    data_keys: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The columns that it was trained on, how it reads long texts, and a masked-LM run's row length"""
    adapter: Adapter | None = field(default=None, repr=False)
    """The LoRA adapter that `params` have merged in, for `export` as peft"""
    _read_from: tuple[guard.Input, ...] = field(default=(), repr=False, kw_only=True)
    """The files that it came from, which an export may not replace"""
    provenance: Mapping[str, Any] = field(default_factory=dict, init=False, repr=False)
    """Its base model, data, settings and metrics, for an export's card. A changed copy has none."""
    unrun: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """The parts of its checkpoint that bertjax does not run. With any, it can be trained, and does not answer."""

    def __post_init__(self) -> None:
        check_pooling(self.params or {}, self.pooling)

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached for this process's devices."""
        return {one.name: getattr(self, one.name) for one in dataclasses.fields(self)}

    @property
    def labels(self) -> tuple[str, ...]:
        """What each of a classifier's or tagger's logits stands for."""
        return tuple((self._stored_task or {}).get("labels", ()))

    @property
    def embedding_size(self) -> int:
        """The width of `embed`'s vectors."""
        return self.pooling.width(dict(heads_in(self.params)).get("projection", self.config.hidden_size))

    def __call__(
        self,
        input_ids: Array = None,
        attention_mask: Array = None,
        token_type_ids: Array = None,
        position_ids: Array = None,
        *,
        inputs_embeds: Array = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Outputs:
        """Run the model on padded arrays, as Transformers' models take them.

        Args:
            input_ids: `[rows, length]`. A multiple-choice model also takes `[rows, choices, length]`.
            attention_mask: 1 for a token and 0 for padding. What padding computes means nothing.
            token_type_ids: 0 for the first text of a pair and 1 for the second.
            position_ids: Counted from `config.position_offset`, which is 0 except for RoBERTa.
            inputs_embeds: Word vectors in place of `input_ids`, before positions and the norm.
            output_hidden_states: Also give `hidden_states`.
            output_attentions: Also give `attentions`.

        Returns:
            Every head's outputs. A masked-LM head's logits are computed only when they are read.
        """
        arrays = input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        wanted = {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        return self.apply(self._rounded_params, dict(zip(PADDED_KEYS, arrays, strict=True)), **wanted)

    def apply(
        self,
        params: Params,
        batch: Batch | Mapping[str, Array],
        *,
        dropout_key: Array = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Outputs:
        """The pure function behind a call, to `jit`, `grad`, `vmap` or `pmap`.

        Args:
            params: A tree like `self.params`.
            batch: What `pack` gives, or the arrays of a call by their names, as `tokenize` gives them.
            dropout_key: A JAX key turns dropout on.
        """
        batch, replacements = read_batch(self.config, batch, has_choices="choice" in params.get("heads", {}))
        arrays, is_plain = (params, batch, replacements), dropout_key is None and not output_attentions
        compute = compute_for_call(self.compute, self.config, batch.token_ids.shape[-1], arrays, is_plain)
        bert = Bert(self.config, self._heads_in(params), compute, self.pooling, trace_once=True)
        wanted = ("hidden_states",) * bool(output_hidden_states) + ("attentions",) * bool(output_attentions)
        return forward(bert, params, batch, replacements, dropout_key, wanted)

    @one_call()
    def tokenize(self, texts: Iterable[Text], *, max_length: int | None = None) -> dict[str, np.ndarray]:
        """`input_ids`, `attention_mask` and `token_type_ids` for texts or pairs, padded on the right to the longest."""
        sequences, tokenizer = self._encode(texts, max_length), self._featurizer(DataConfig()).tokenizer
        batch = sequences.as_batch(int(sequences.lengths.max()), slots=1)
        pad = np.int32(tokenizer.backend.token_to_id(tokenizer.special.pad) or 0)
        ids = np.where(batch.sequence_ids, batch.token_ids, pad)
        return {"input_ids": ids, "attention_mask": batch.sequence_ids, "token_type_ids": batch.type_ids}

    @one_call()
    def pack(
        self,
        texts: Iterable[Text],
        targets: Mapping[str, Any] | None = None,
        *,
        max_length: int | None = None,
        length: int | None = None,
        rows: int | None = None,
    ) -> Batch:
        """Several texts to a row, in order, so that `outputs.pooler_output[batch.occupied]` has a vector for each.

        Args:
            texts: Texts or pairs of texts.
            targets: By a loss's name, one entry for each text. They get their slots and weights in the batch.
            max_length: Where a text is cut.
            length: Of a row; by default the least multiple of 128 that holds the longest text.
            rows: By default as few as will do. Fix it and `length` to compile only once.
        """
        sequences = self._encode(texts, max_length)
        arrays = {name: np.asarray(values) for name, values in (targets or {}).items()}
        for name, values in arrays.items():
            if values.shape[:1] != sequences.lengths.shape or values.dtype.kind not in "biuf":
                raise BertjaxError(f"the targets {name!r} must be numbers, with an entry for each text")
        length = length or round_up(int(sequences.lengths.max()), 128)
        return dataclasses.replace(sequences, targets=arrays).as_batch(length, max(length // 4, 1), rows)

    @one_call()
    def predict(
        self, texts: Iterable[Any], *, top_k: int | None = None, max_length: int | None = None
    ) -> list[Mapping[str, Any]]:
        """The task's answer for each text, pair of texts, or dict with the columns that a file would have.

        With `top_k`, a classifier adds a `ranking` of so many labels, and a mask gets so many tokens. 0 means all.
        A long single text is read in windows. An answer for an input that had to be cut has `"truncated": True`.
        """
        return list(self._predict([Listed(texts)], _data_config(max_length), self._answering(top_k)))

    @one_call()
    def zero_shot(
        self, texts: Iterable[str], labels: Iterable[str], *, template: str = TEMPLATE, multi_label: bool = False
    ) -> list[Mapping[str, Any]]:
        """Classify by an NLI model: each text's best `label`, its `score`, and the `ranking` of all the labels.

        Args:
            texts: The premises.
            labels: Any names.
            template: The hypothesis, with `{}` for the label.
            multi_label: Score each label by itself, against its contradiction. Otherwise a text's scores add up to 1.
        """
        task = ZeroShot.on(self._task_with_heads(), labels, template, multi_label, top_k=0)
        return list(self._predict([Listed(texts)], DataConfig(), task))

    @one_call()
    def rerank(self, query: str, passages: Iterable[str], *, top_k: int | None = None) -> list[dict[str, Any]]:
        """The passages' `index`, `text` and `score`, best first, by a cross-encoder with one output or two classes.

        `top_k` keeps so many, and 0 means all.
        """
        if widths(self._task_with_heads().heads).get("classifier") not in (1, 2):
            raise BertjaxError("rerank needs a cross-encoder: a regressor, or a classifier with two classes")
        is_list = isinstance(passages, Iterable) and not isinstance(passages, str | Mapping)
        if not is_list or getattr(passages, "ndim", 1) != 1 or (top_k is not None and top_k < 0):
            raise BertjaxError("rerank takes a query, a list of passages, and a top_k of 0 or more")
        passages = list(passages)  # a pandas Series would look a position up among its labels
        pairs = records_from((query, passage) for passage in passages)
        output = predictor.Output("logits", self._task_with_heads().heads)
        answers = predictor.predict(self._runner, self._placed_params, output, pairs, self._featurizer(DataConfig()))
        hits = []
        for index, answer in enumerate(map(dict, answers)):
            score = relevance(self.task, answer.pop("logits")[None]).item()
            hits.append({"index": index, "text": passages[index], "score": score, **answer})
        return sorted(hits, key=lambda hit: -hit["score"])[: top_k or None]

    @one_call()
    def embed(self, texts: Iterable[Text], *, prompt: str | None = None, max_length: int | None = None) -> np.ndarray:
        """One float32 vector a text, pooled as `self.pooling` says.

        Args:
            texts: Texts or pairs of texts.
            prompt: What goes before each: the name of one of the model's prompts, such as "query" or "document", or a
                text. By default it is the model's default prompt, and "" is none.
            max_length: Where a text is cut, with its prompt.
        """
        blocks = self._embed(records_from(texts), _data_config(max_length), prompt)
        return np.concatenate([np.zeros((0, self.embedding_size), np.float32), *blocks])

    @one_call()
    def evaluate(
        self, files: PathName | Sequence[Any], overrides: Mapping[str, Any] | None = None, *, report: bool = False
    ) -> dict[str, Any]:
        """The task's metrics on labelled files, or a list of examples. A model with no task is scored as an embedder.

        `overrides` are config keys, such as `{"data.label": "intent"}` or `{"multilabel.threshold": 0.3}`.
        For a classifier or a tagger, `report` adds `labels`, `confusion`, `mistakes` and `calibration`.
        """
        run = read_run_config(overrides, {"data.eval": files})
        if not run.data.eval:
            raise BertjaxError("there is nothing to evaluate on; give a file or a list of examples")
        own = Checkpoint(self.config, self.params, task=self._stored_task, pooling=self.pooling)
        task = choose_task(own, run, overrides or {}) or self.task
        report_unused_in_evaluation(run, task)
        compute = dataclasses.replace(self.compute, **run.given_in("compute"))
        devices(compute.device)
        changes = {"task": task, "pooling": run.embed.pooling_for(own), "compute": compute}
        changes |= {"tokenizer": tokenizer_for(run, self.tokenizer, self.config)}
        is_same = all(getattr(self, name) == value for name, value in changes.items())
        return (self if is_same else dataclasses.replace(self, **changes))._evaluate(run, report)  # type: ignore[arg-type]

    def save(self, folder: PathName) -> None:
        """Write bertjax's own model folder, whole or not at all. It replaces an earlier model and nothing else."""
        native.write(self._checkpoint(), as_path(folder))

    @one_call()
    def export(self, folder: PathName, format: str, *, quantize: str | None = None, force: bool = False) -> None:
        """Write the model for serving, as hf, peft, onnx, savedmodel or stablehlo, and check it in that runtime.

        `quantize="int8"` is for onnx. `force` replaces the model in a folder that is not empty, but never in the
        one that this model came from.
        """
        guard.check_model_folder(as_path(folder), self._read_from)
        heads = self._task_with_heads().heads if self.task else None
        export(self._checkpoint(), heads, as_path(folder), format, quantize, force)

    def _heads_in(self, params: Params) -> Heads:
        """Those that a call runs. A masked-LM head that was left beside a classifier is not among them."""
        own, found = self.task.heads if self.task else (), params.get("heads", {})
        is_left_over = MASKED_LM not in own and bool({"classifier", "choice", "tagger"} & found.keys())
        names = BUILT_IN_HEADS - {"masked_lm"} if is_left_over else BUILT_IN_HEADS
        flax_heads = (head for head in own if isinstance(head, FlaxHead) and head.name in found)
        return *(head for head in heads_in(params) if head.name in names), *flax_heads

    def _encode(self, texts: Iterable[Text], max_length: int | None) -> Sequences:
        if not (records := list(records_from(texts))):
            raise BertjaxError("there are no texts to make a batch of")
        featurizer = self._featurizer(_data_config(max_length))
        sequences = Sequences.encode(records, featurizer)
        predictor.report_truncation(sequences.truncated, "texts", featurizer)
        return sequences

    def _checkpoint(self) -> Checkpoint:
        if self.task:
            check_storable(self.task)
        params = jax.tree.map(lambda x: np.asarray(x, np.float32), self.params)
        validate(params, self.config, "the model", self._stored_task)
        adapter = self.adapter if self.adapter and self.adapter.is_in(params) else None
        parts = self.config, params, self.tokenizer, self._stored_task, self.pooling, self.max_length
        return Checkpoint(*parts, adapter=adapter, provenance=self.provenance, unrun=self.unrun)

    def _evaluate(self, run: RunConfig, report: bool = False) -> dict[str, Any]:
        task: Task | None = self._task_with_heads() if self._stored_task else None
        if report and not can_report(task):
            raise BertjaxError(f"a report is for classify, multilabel and tag, and this is {describe_task(task)}")
        with contextlib.nullcontext() if task else about("the model has no head, so it is scored as an embedder"):
            task = task or Embed(projection=dict(heads_in(self.params)).get("projection", 0))
            featurizer = self._featurizer(run.data, self.data_keys.get("max_length"))
            with columns.fitted(run.data.eval, run.data, self.data_keys) as (files, data):
                dataset = task.eval_dataset(files, data.train, dataclasses.replace(run, data=data), featurizer)
        predictor.report_truncation(dataset.summary().get("truncated", 0), "examples", featurizer)
        metrics, readout = predictor.evaluate(self._runner, self._placed_params, task, dataset)
        return metrics | report_on(task, readout, dataset) if report else metrics

    def _answering(self, top_k: int | None) -> Task:
        if top_k is None:
            return self._task_with_heads()
        if isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 0:
            raise BertjaxError(f"top_k must be a whole number, or 0 for all, not {top_k!r:.60}")
        return self._task_with_heads().with_top_k(int(top_k))

    def _predict(
        self, files: Inputs, data: DataConfig, task: Task | None = None, keep: Sequence[str] = ()
    ) -> Iterator[Mapping[str, Any]]:
        """`keep` names the columns that are copied into the answers."""
        task, featurizer, kept = task or self._task_with_heads(), self._featurizer(data), columns.Kept(keep)
        with self._reading(files, data) as records:
            params, records = self._predicting_params, kept.watch(records) if keep else records
            answers = predictor.predict(self._runner, params, task, records, featurizer, data.skip_bad_rows)
            yield from map(kept.beside, answers) if keep else answers

    def _with_provenance(self, provenance: Mapping[str, Any]) -> "Model":
        model = copy.copy(self)
        object.__setattr__(model, "provenance", provenance)
        return model

    @contextlib.contextmanager
    def _reading(self, files: Inputs, data: DataConfig) -> Iterator[Iterator[Record]]:
        """What there is to predict for."""
        with columns.fitted(files, data, self.data_keys) as (files, data):
            yield self._task_with_heads().read(files, dataclasses.replace(data, corpus=(), queries=()), labelled=False)

    def _logits(self, records: Iterable[Record]) -> np.ndarray:
        """The classifier's, [records, classes]."""
        heads, featurizer = self._task_with_heads().heads, self._featurizer(DataConfig())
        blocks = predictor.outputs(
            self._runner, self._placed_params, predictor.Output("logits", heads), records, featurizer
        )
        return np.concatenate([np.zeros((0, widths(heads)["classifier"]), np.float32), *blocks])

    def _embed(self, records: Iterable[Record], data: DataConfig, prompt: str | None = None) -> Iterator[np.ndarray]:
        return predictor.embed(self._runner, self._placed_params, records, self._featurizer(data), prompt)

    @property
    def _stored_task(self) -> dict[str, Any] | None:
        return store_task(self.task, self.data_keys) or (dict(self.unknown_task) if self.unknown_task else None)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self.config, self.compute, make_mesh(jax.local_devices()), self.pooling)

    @functools.cached_property
    def _rounded_params(self) -> Params:
        """Every answer is computed with these. `apply`, which is for training, takes its caller's."""
        unrun.refuse(self.unrun)
        with jax.ensure_compile_time_eval():  # the first call may be traced, and a tracer must not be kept
            return rounded(self.params, self.compute, self.config, jax.local_devices()[0])

    @functools.cached_property
    def _placed_params(self) -> Params:
        return self._runner.place(self._rounded_params)

    @functools.cached_property
    def _predicting_params(self) -> Params:
        return without_spare_rows(self._placed_params, self._featurizer(DataConfig()).tokenizer.vocab_size)

    def _featurizer(self, data: DataConfig, row_length: int | None = None) -> Featurizer:
        if self.tokenizer is None:
            raise BertjaxError("the model has no tokenizer; set tokenizer.source to a vocab.txt, folder or Hub name")
        limit = length_limit(self.config, row_length or self.max_length, data.max_length)
        long_texts = data.long_texts or self.data_keys.get("long_texts", "windows")
        return Featurizer(self.tokenizer, self.config, limit, data.pack, self.pooling, long_texts)

    def _task_with_heads(self) -> Task:
        unrun.refuse(self.unrun)
        if self.task is None and self.unknown_task:
            remedy = "register it before loading the model, or set task=MODULE:CLASS"
            raise BertjaxError(f"the model's task, {self.unknown_task.get('name')!r}, is not known; {remedy}")
        if self.task is None:
            raise BertjaxError("the model has no head to predict with; train it on a task first, or use embed")
        found = with_heads(self.params, self.task.heads).get("heads", {})
        if missing := [head.name for head in self.task.heads if head.name not in found]:
            raise BertjaxError(f"the model has no {missing[-1]} head; train it with task={self.task.name} first")
        return self.task


def _data_config(max_length: int | None) -> DataConfig:
    return DataConfig() if max_length is None else read_run_config({"data.max_length": max_length}).data
