"""Answering a file of questions from a file of examples, and scoring the answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice, quiet
from bertjax.core.task import Record
from bertjax.formats.modelscope import RequestConfig
from bertjax.inference.model import Model
from bertjax.retrieval.faq.encoder import tokenize
from bertjax.retrieval.faq.index import FaqIndex, answer_from, marked_if_cut
from bertjax.retrieval.faq.pipeline import FaqPipeline
from bertjax.retrieval.faq.selection import auroc
from bertjax.retrieval.faq.support_sets import Label, respelled, with_labels_respelled

Answers = list[dict[str, Any]]


def answer(
    model: Model,
    support: Sequence[Record],
    queries: Sequence[Record],
    out_of_scope: Sequence[Record] = (),
    *,
    method: str = "auto",
    threshold: float | None = None,
    top_k: int = 3,
) -> tuple[Answers, dict[str, Any]]:
    """Return an answer for each query, and a summary. The method `network` scores as a request does."""
    support = with_labels_respelled(support)
    labels = [record.label for record in support]
    summary: dict[str, Any]
    if method == "network":
        answers = _answer_by_network(model, support, _texts(queries), threshold, top_k)
        summary = {"examples": len(queries), "method": method, "threshold": threshold}
    else:
        index = FaqIndex(
            model, _texts(support), labels, method=method, out_of_scope=_texts(out_of_scope), threshold=threshold
        )
        answers = index.query(_texts(queries), top_k)
        summary = {
            "examples": len(queries),
            "method": index.method,
            "threshold": index.threshold,
            "validation_accuracy": index.validation_accuracy,
        }
    expected = [query.label for query in queries]
    if expected[0] is not None:
        summary |= _figures(answers, respelled(expected, labels), set(labels))
    return answers, summary


def _answer_by_network(
    model: Model, support: Sequence[Record], questions: list[str], threshold: float | None, top_k: int
) -> Answers:
    """Answer through one request, which has the default names for its keys whatever the model's are."""
    default_keys = {key: name for key, name in vars(RequestConfig()).items() if key != "pad_support"}
    pipeline = FaqPipeline(model, **default_keys)
    examples = [{"text": record.text, "label": record.label} for record in support]
    rankings = pipeline({"query_set": questions, "support_set": examples})["output"]
    with quiet():  # the request has counted the texts that were cut
        sequences = tokenize(pipeline.preprocessor._predictor, questions)
    answers = [answer_from(ranking[:top_k], threshold) for ranking in rankings]
    return list(marked_if_cut(answers, sequences))


def _texts(records: Sequence[Record]) -> list[str]:
    return [record.text for record in records]


def _figures(answers: Answers, labels: list[Label], known: set[str]) -> dict[str, float]:
    """Score the answers against their labels. A query whose label no support example has is out of scope."""
    in_scope = np.array([label in known for label in labels])
    unseen = some(dict.fromkeys(label for label in labels if label not in known))
    if not in_scope.any():
        raise BertjaxError(f"no query has a label of the support set: they have {unseen}, and it {some(sorted(known))}")
    best_labels = [answer["ranking"][0]["label"] for answer in answers]
    is_right = np.array([best == label for best, label in zip(best_labels, labels, strict=True)])
    is_answered = np.array([answer["label"] is not None for answer in answers])
    figures = {"accuracy": float(is_right[in_scope].mean()), "answered": float(is_answered[in_scope].mean())}
    if in_scope.all():
        return figures
    notice(f"no support example has the labels {unseen}, so their queries count as out of scope, and not in accuracy")
    scores = np.array([answer["score"] for answer in answers])
    return figures | {
        "out_of_scope": int((~in_scope).sum()),
        "turned_away": float(1 - is_answered[~in_scope].mean()),
        "auroc": auroc(scores[in_scope], scores[~in_scope]),
    }
