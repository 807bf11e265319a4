"""Embedding queries and documents for search, and scoring their pairs with a reranker."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError, suggest
from bertjax.base.notices import notice_once, progress_bar
from bertjax.base.storage import PathName
from bertjax.core import prompts
from bertjax.core.model_config import Pooling
from bertjax.core.task import Record
from bertjax.inference.loading import load
from bertjax.inference.model import Model
from bertjax.inference.predictor import Predictor
from bertjax.retrieval.vectors import finite, unit
from bertjax.tasks.distill.base import classifier_logits
from bertjax.tasks.output import is_cross_encoder
from bertjax.tasks.rerank import relevance

SIMILARITIES = ("cosine", "dot")
_WORTH_A_BAR = 1000  # texts


def as_model(model: Model | PathName) -> Model:
    """Return the model, loading it first if it is given by its name or path."""
    return model if isinstance(model, Model) else load(model)


def choose_similarity(pooling: Pooling, asked: str | None) -> str:
    """Return the similarity that was asked for, or else the one that the model declares."""
    if asked is None and pooling.similarity not in SIMILARITIES:
        raise BertjaxError(
            f"the model's vectors are compared by {pooling.similarity} distance, and search scores only inner "
            'products; to search by their cosine all the same, give similarity="cosine", or --similarity cosine'
        )
    if asked is None:
        return pooling.similarity
    if asked not in SIMILARITIES:
        raise BertjaxError(f"unknown similarity {asked!r}; {suggest(str(asked), SIMILARITIES)}")
    return asked


def report_unused_prompts(pooling: Pooling, query: str, document: str) -> None:
    """Remark on a prompt of the model's that a search with these two prompts passes over."""
    if pooling.prompt and prompts.text_of(pooling) not in (query, document):
        notice_once(
            "queries and documents get their own prompts, and not the default one, embed.prompt; "
            "to change them, set embed.query_prompt and embed.document_prompt"
        )
    unused = dict(pooling.prompts).keys() & {"passage", "corpus"}
    if unused and not document:
        notice_once(f"documents get no prompt; for the model's {min(unused)!r}, give its text as embed.document_prompt")


def search_vectors(embedder: Predictor, texts: Sequence[str], width: int, similarity: str) -> np.ndarray:
    """Return a vector for each text, such that the inner product of two is their similarity."""
    vectors = np.empty((len(texts), width), np.float32)
    first = 0
    with _bar("embedding", len(texts)) as bar:
        for block in embedder.blocks(Record(text, None, "") for text in texts):
            block = finite(block)
            vectors[first : first + len(block)] = unit(block) if similarity == "cosine" else block
            first += len(block)
            bar.update(len(block))
    return vectors


def as_reranker(model: Model | PathName) -> Model:
    """Return the model, or refuse it if it is not a cross-encoder."""
    model = as_model(model)
    if not model.task or not is_cross_encoder(model.checked_task()):
        raise BertjaxError("a reranker must be a cross-encoder: a model with one output, or with two classes")
    return model


def rerank_scores(reranker: Model, queries: Iterable[str], documents: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """Return the scores of each query's own documents. All pairs are packed together."""
    counts = [len(texts) for texts in documents]
    pairs = ((query, text) for query, texts in zip(queries, documents, strict=True) for text in texts)
    records = (Record(pair, None, "") for pair in _bar("reranking", sum(counts), pairs))
    logits = classifier_logits(reranker, records)
    if not np.isfinite(logits).all():
        raise BertjaxError("the reranker gives NaN or infinite scores, so its weights are damaged")
    return np.split(relevance(reranker.task, logits), np.cumsum(counts, dtype=int))[:-1]


def _bar(action: str, count: int, texts: Iterable[Any] | None = None) -> Any:
    return progress_bar(iterable=texts, total=count, desc=action, unit="text", disable=count < _WORTH_A_BAR)
