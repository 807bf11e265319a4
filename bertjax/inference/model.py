"""`bertjax.load` and the model that it gives."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.base.errors import BertjaxError, about, some
from bertjax.base.storage import PathName, as_path
from bertjax.core.batch import Array, Batch, Outputs
from bertjax.core.checkpoint import Checkpoint, length_limit
from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.initialize import fill_missing
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import ComputeConfig, RunConfig, read_run_config
from bertjax.core.schema import POOLER, Params, heads_in, validate
from bertjax.core.task import Featurizer, Record
from bertjax.core.tokenizer import Text, Tokenizer
from bertjax.data.records import records_from
from bertjax.exports.export import export
from bertjax.formats import native
from bertjax.formats.detect import read_checkpoint
from bertjax.inference import predictor
from bertjax.inference.inputs import check_batch, padded_batch
from bertjax.inference.runner import Runner
from bertjax.nn.bert import Bert
from bertjax.nn.compute import choose_compute
from bertjax.parallel.devices import devices
from bertjax.parallel.mesh import make_mesh
from bertjax.tasks.base import Task
from bertjax.tasks.embed import Embed
from bertjax.tasks.stored import choose_task, store_task

_PADDED_KEYS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True, eq=False)
class Model:
    """An encoder, its heads and its tokenizer. It never changes: `dataclasses.replace` gives a changed copy."""

    config: ModelConfig
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None = field(default=None, repr=False)
    task: Task | None = None
    pooling: Pooling = Pooling()
    max_length: int | None = None
    compute: ComputeConfig = ComputeConfig()
    unknown_task: Mapping[str, Any] | None = field(default=None, repr=False)
    """The stored form of a task that is not registered, so that saving does not lose it"""

    @property
    def labels(self) -> tuple[str, ...]:
        """What each of a classifier's or tagger's logits stands for."""
        return tuple((self._stored_task or {}).get("labels", ()))

    @property
    def embedding_size(self) -> int:
        """The width of `embed`'s vectors."""
        return dict(heads_in(self.params)).get("projection", self.config.hidden_size)

    def __call__(self, input_ids: Array, attention_mask: Array = None, token_type_ids: Array = None) -> Outputs:
        """Every head's outputs for padded `[rows, length]` arrays.

        A multiple-choice model also takes `[rows, choices, length]`, and its logits are then `[rows, choices]`.
        """
        arrays = input_ids, attention_mask, token_type_ids
        return self.apply(self.params, dict(zip(_PADDED_KEYS, arrays, strict=True)))

    def apply(self, params: Params, batch: Batch | Mapping[str, Array], *, dropout_key: Array = None) -> Outputs:
        """The pure function, to `jit`, `grad`, `vmap` or `pmap`.

        `batch` is a packed `Batch`, or a mapping with `input_ids` and, optionally, `attention_mask` and
        `token_type_ids`. Dropout is on when there is a `dropout_key`.
        """
        if isinstance(batch, Batch):
            check_batch(self.config, batch)
        elif isinstance(batch, Mapping) and "input_ids" in batch:
            has_choices = "choice" in params.get("heads", {})
            batch = padded_batch(self.config, *(batch.get(key) for key in _PADDED_KEYS), has_choices=has_choices)
        else:
            raise BertjaxError(f"batch must be a bertjax.Batch or a mapping with the keys {some(_PADDED_KEYS)}")
        # XLA cannot split a kernel over devices, and the caller's arrays may be sharded in any way.
        attention = "xla" if self.compute.attention == "auto" else self.compute.attention
        settings = dataclasses.replace(self.compute, attention=attention)
        compute = choose_compute(settings, self.config, batch.token_ids.shape[-1], jax.local_devices()[0])
        return _forward(Bert(self.config, heads_in(params), compute, self.pooling), params, batch, dropout_key)

    def predict(self, texts: Iterable[Any], *, max_length: int | None = None) -> list[Mapping[str, Any]]:
        """The task's answer for each text, pair of texts, or dict with the columns that a file would have."""
        return list(self._predict([Listed(texts)], _data_config(max_length)))

    def rerank(self, query: str, passages: Sequence[str], *, top_k: int | None = None) -> list[dict[str, Any]]:
        """The passages' `index`, `text` and `score`, best first, by a cross-encoder with one output or two classes."""
        if dict(self._task_with_heads().heads).get("classifier") not in (1, 2):
            raise BertjaxError("rerank needs a cross-encoder: a regressor, or a classifier with two classes")
        if isinstance(passages, str) or (top_k is not None and top_k < 0):
            raise BertjaxError("rerank takes a query, a list of passages, and a top_k of 0 or more")
        logits = self._logits(records_from((query, passage) for passage in passages))
        scores = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        order = np.argsort(-scores, kind="stable")[:top_k].tolist()
        return [{"index": index, "text": passages[index], "score": float(scores[index])} for index in order]

    def embed(self, texts: Iterable[Text], *, max_length: int | None = None) -> np.ndarray:
        """One float32 vector a text, pooled as `self.pooling` says."""
        blocks = self._embed(records_from(texts), _data_config(max_length))
        return np.concatenate([np.zeros((0, self.embedding_size), np.float32), *blocks])

    def evaluate(self, files: PathName | Sequence[Any], overrides: Mapping[str, Any] | None = None) -> dict[str, float]:
        """The task's metrics on labelled files, or a list of examples. A model with no task is scored as an embedder.

        `overrides` are config keys, such as `{"data.label": "intent"}` or `{"multilabel.threshold": 0.3}`.
        """
        run = read_run_config(overrides, {"data.eval": files})
        if not run.data.eval:
            raise BertjaxError("there is nothing to evaluate on; give a file or a list of examples")
        own = Checkpoint(self.config, self.params, task=self._stored_task)
        changes = choose_task(own, run, overrides or {}) or self.task, run.embed.apply(self.pooling)
        if changes == (self.task, self.pooling):
            return self._evaluate(run)
        return dataclasses.replace(self, task=changes[0], pooling=changes[1])._evaluate(run)

    def save(self, folder: PathName) -> None:
        """Write bertjax's own model folder, whole or not at all. It replaces an earlier model and nothing else."""
        native.write(self._checkpoint(), as_path(folder))

    def export(self, folder: PathName, format: str, *, quantize: str | None = None, force: bool = False) -> None:
        """Write the model for serving, as hf, onnx, savedmodel or stablehlo, and check it in that runtime.

        `quantize="int8"` is for onnx. `force` replaces the model in a folder that is not empty.
        """
        heads = self._task_with_heads().heads if self.task else None
        export(self._checkpoint(), heads, as_path(folder), format, quantize, force)

    def _checkpoint(self) -> Checkpoint:
        params = jax.tree.map(lambda x: np.asarray(x, np.float32), self.params)
        validate(params, self.config, "the model")
        return Checkpoint(self.config, params, self.tokenizer, self._stored_task, self.pooling, self.max_length)

    def _evaluate(self, run: RunConfig) -> dict[str, float]:
        task: Task | None = self._task_with_heads() if self._stored_task else None
        with contextlib.nullcontext() if task else about("the model has no head, so it is scored as an embedder"):
            task = task or Embed(projection=dict(heads_in(self.params)).get("projection", 0))
            featurizer = self._featurizer(run.data)
            dataset = task.dataset(run.data.eval, run, featurizer)
        predictor.report_truncation(dataset.summary().get("truncated", 0), "examples", featurizer)
        return predictor.evaluate(self._runner, self._placed_params, task, dataset)

    def _predict(self, files: Inputs, data: DataConfig) -> Iterator[Mapping[str, Any]]:
        task, featurizer = self._task_with_heads(), self._featurizer(data)
        params = _without_spare_rows(self._placed_params, featurizer.tokenizer.vocab_size)
        return predictor.predict(self._runner, params, task, task.read(files, data, labelled=False), featurizer)

    def _logits(self, records: Iterable[Record]) -> np.ndarray:
        """The classifier's, [records, classes]."""
        heads, featurizer = self._task_with_heads().heads, self._featurizer(DataConfig())
        blocks = predictor.outputs(
            self._runner, self._placed_params, predictor.Output("logits", heads), records, featurizer
        )
        return np.concatenate([np.zeros((0, dict(heads)["classifier"]), np.float32), *blocks])

    def _embed(self, records: Iterable[Record], data: DataConfig) -> Iterator[np.ndarray]:
        return predictor.embed(self._runner, self._placed_params, records, self._featurizer(data))

    @property
    def _stored_task(self) -> dict[str, Any] | None:
        return store_task(self.task) or (dict(self.unknown_task) if self.unknown_task else None)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self.config, self.compute, make_mesh(jax.local_devices()), self.pooling)

    @functools.cached_property
    def _placed_params(self) -> Params:
        return self._runner.place(self.params)

    def _featurizer(self, data: DataConfig) -> Featurizer:
        if self.tokenizer is None:
            raise BertjaxError("the model has no tokenizer; set tokenizer.source to a vocab.txt, folder or Hub name")
        limit = length_limit(self.config, self.max_length, data.max_length)
        return Featurizer(self.tokenizer, self.config, limit, data.pack)

    def _task_with_heads(self) -> Task:
        if self.task is None and self.unknown_task:
            remedy = "register it before loading the model, or set task=MODULE:CLASS"
            raise BertjaxError(f"the model's task, {self.unknown_task.get('name')!r}, is not known; {remedy}")
        if self.task is None:
            raise BertjaxError("the model has no head to predict with; train it on a task first, or use embed")
        if missing := [head.name for head in self.task.heads if head not in heads_in(self.params)]:
            raise BertjaxError(f"the model has no {missing[-1]} head; train it with task={self.task.name} first")
        return self.task


def load(source: PathName, overrides: Mapping[str, Any] | None = None) -> Model:
    """Open a checkpoint of any supported format; or make fresh weights from a preset (`tiny` to `large`) or a config.

    `source` is a Hub name, a folder, a file or a TensorFlow prefix. `overrides` are config keys, such as
    `{"compute.dtype": "float32"}` or `{"architecture.max_positions": 128, "architecture.pretraining_heads": False}`.
    """
    run = read_run_config(overrides)
    devices(run.compute.device)
    checkpoint = read_checkpoint(os.fspath(source), run.architecture, run.tokenizer)
    params = checkpoint.params or fill_missing({}, checkpoint.config, (POOLER,), run.train.seed, run.train.init)
    task = choose_task(checkpoint, run, overrides or {})
    return Model(
        checkpoint.config,
        jax.device_put(params),
        checkpoint.tokenizer,
        task,
        run.embed.apply(checkpoint.pooling),
        run.data.max_length or checkpoint.max_length,
        run.compute,
        None if task else checkpoint.task,
    )


def _without_spare_rows(params: Params, tokens: int) -> Params:
    """A word table may be padded past the vocabulary, and a row that spells nothing must never fill a mask."""
    head = params.get("heads", {}).get("masked_lm")
    if head is None or head["bias"].size == tokens:
        return params
    return params | {"heads": params["heads"] | {"masked_lm": head | {"bias": head["bias"].at[tokens:].set(-1e9)}}}


def _data_config(max_length: int | None) -> DataConfig:
    return DataConfig() if max_length is None else read_run_config({"data.max_length": max_length}).data


@functools.partial(jax.jit, static_argnums=0)
def _forward(bert: Bert, params: Params, batch: Batch, dropout_key: Array) -> Any:
    seed = None if dropout_key is None else jax.random.bits(dropout_key, (), jnp.uint32)
    if batch.token_ids.ndim == 2:
        return bert.apply({"params": params}, batch, seed)
    outer = batch.token_ids.shape[:-1]  # nothing under `vmap`, or rows and choices
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(outer) :]), batch)
    outputs = jax.tree.map(lambda x: x.reshape((*outer, *x.shape[1:])), bert.apply({"params": params}, rows, seed))
    return outputs._replace(logits=outputs.logits[..., 0]) if len(outer) == 2 else outputs
