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
    """An answer for each query, and a summary. The method `network` scores as a request does."""
    support = with_labels_respelled(support)
    texts, labels, asked = _texts(support), [record.label for record in support], _texts(queries)
    validated = {}
    if method == "network":
        keys = {key: name for key, name in vars(RequestConfig()).items() if key != "pad_support"}
        examples = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
        pipeline = FaqPipeline(model, **keys)
        rankings = pipeline({"query_set": asked, "support_set": examples})["output"]
        with quiet():  # the request has counted the texts that were cut
            sequences = tokenize(pipeline.preprocessor._predictor, asked)
        answers = list(marked_if_cut((answer_from(ranking[:top_k], threshold) for ranking in rankings), sequences))
    else:
        index = FaqIndex(model, texts, labels, method=method, out_of_scope=_texts(out_of_scope), threshold=threshold)
        answers, method, threshold = index.query(asked, top_k), index.method, index.threshold
        validated = {"validation_accuracy": index.validation_accuracy}
    expected = [query.label for query in queries]
    figures = {} if expected[0] is None else _figures(answers, respelled(expected, labels), set(labels))
    return answers, {"examples": len(queries), "method": method, "threshold": threshold, **validated, **figures}


def _texts(records: Sequence[Record]) -> list[str]:
    return [record.text for record in records]


def _figures(answers: Answers, labels: list[Label], known: set[str]) -> dict[str, float]:
    """A query whose label no support example has is out of scope."""
    is_inside = np.array([label in known for label in labels])
    unseen = some(dict.fromkeys(label for label in labels if label not in known))
    if not is_inside.any():
        raise BertjaxError(f"no query has a label of the support set: they have {unseen}, and it {some(sorted(known))}")
    is_right = np.array([one["ranking"][0]["label"] == label for one, label in zip(answers, labels, strict=True)])
    is_answered = np.array([one["label"] is not None for one in answers])
    figures = {"accuracy": float(is_right[is_inside].mean()), "answered": float(is_answered[is_inside].mean())}
    if is_inside.all():
        return figures
    notice(f"no support example has the labels {unseen}, so their queries count as out of scope, and not in accuracy")
    scores = np.array([one["score"] for one in answers])
    return figures | {
        "out_of_scope": int((~is_inside).sum()),
        "turned_away": float(1 - is_answered[~is_inside].mean()),
        "auroc": auroc(scores[is_inside], scores[~is_inside]),
    }
