"""A model as the encoder of queries and documents, and a cross-encoder as their judge."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError, suggest
from bertjax.base.notices import notice_once, progress_bar
from bertjax.base.storage import PathName
from bertjax.core import prompts
from bertjax.core.schema import widths
from bertjax.core.task import Record
from bertjax.inference import predictor
from bertjax.inference.loading import load
from bertjax.inference.model import Model, _data_config
from bertjax.retrieval.vectors import finite, unit
from bertjax.tasks.rerank import relevance

SIMILARITIES = "cosine", "dot"
_WORTH_A_BAR = 1000  # texts


def as_model(model: Model | PathName) -> Model:
    return model if isinstance(model, Model) else load(model)


class BiEncoder:
    """The inner product of its vectors is the similarity. The prompts are those that training gives a pair."""

    def __init__(
        self, model: Model, similarity: str | None, max_length: int | None = None, texts: Sequence[str] | None = None
    ) -> None:
        """`texts` are the query's and the document's prompts, in place of the model's. No `similarity` is its own."""
        if similarity is None:
            similarity = _own_similarity(model)
        if similarity not in SIMILARITIES:
            raise BertjaxError(f"unknown similarity {similarity!r}; {suggest(str(similarity), SIMILARITIES)}")
        self.model, self.similarity = model, similarity
        self.prompts = dict(zip(prompts.ROLES, texts or prompts.for_pairs(model.pooling), strict=True))
        if model.pooling.prompt and prompts.text_of(model.pooling) not in self.prompts.values():
            notice_once(
                "queries and documents get their own prompts, and not the default one, embed.prompt; "
                "to change them, set embed.query_prompt and embed.document_prompt"
            )
        if not self.prompts["document"] and (unused := dict(model.pooling.prompts).keys() & {"passage", "corpus"}):
            notice_once(
                f"documents get no prompt; for the model's {min(unused)!r}, give its text as embed.document_prompt"
            )
        pooling = dataclasses.replace(model.pooling, prompts=tuple(self.prompts.items()), prompt="")
        self.featurizer = dataclasses.replace(model._featurizer(_data_config(max_length)), pooling=pooling)

    def queries(self, texts: Sequence[str]) -> np.ndarray:
        return self._embed(texts, "query")

    def documents(self, texts: Sequence[str]) -> np.ndarray:
        return self._embed(texts, "document")

    def _embed(self, texts: Sequence[str], role: str) -> np.ndarray:
        model, records = self.model, (Record(text, None, "") for text in texts)
        vectors = np.empty((len(texts), model.embedding_size), np.float32)
        blocks, first = predictor.embed(model._runner, model._placed_params, records, self.featurizer, role), 0
        with _bar("embedding", len(texts)) as bar:
            for block in map(finite, blocks):
                vectors[first : first + len(block)] = unit(block) if self.similarity == "cosine" else block
                first += len(block)
                bar.update(len(block))
        return vectors


class CrossEncoder:
    def __init__(self, model: Model | PathName) -> None:
        self.model = as_model(model)
        if not self.model.task or widths(self.model._task_with_heads().heads).get("classifier") not in (1, 2):
            raise BertjaxError("a reranker must be a cross-encoder: a model with one output, or with two classes")

    def scores(self, queries: Iterable[str], documents: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """The scores of each query's own documents. All pairs are packed together."""
        pairs = ((query, text) for query, texts in zip(queries, documents, strict=True) for text in texts)
        ends = np.cumsum([len(texts) for texts in documents], dtype=int)
        records = (Record(pair, None, "") for pair in _bar("reranking", sum(map(len, documents)), pairs))
        logits = self.model._logits(records)
        if not np.isfinite(logits).all():
            raise BertjaxError("the reranker gives NaN or infinite scores, so its weights are damaged")
        return np.split(relevance(self.model.task, logits), ends)[:-1]


def _own_similarity(model: Model) -> str:
    if (declared := model.pooling.similarity) not in SIMILARITIES:
        raise BertjaxError(
            f"the model's vectors are compared by {declared} distance, and search scores only inner products; to "
            'search by their cosine all the same, give similarity="cosine", or --similarity cosine'
        )
    return declared


def _bar(action: str, count: int, texts: Iterable[Any] | None = None) -> Any:
    return progress_bar(iterable=texts, total=count, desc=action, unit="text", disable=count < _WORTH_A_BAR)
