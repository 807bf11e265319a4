"""`bertjax.FaqPipeline`: ModelScope's request in, and its response out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bertjax.base.storage import PathName
from bertjax.faq import matching
from bertjax.faq.preprocessor import FaqPreprocessor, Request
from bertjax.faq.ranking import Examples, prototypes, unit
from bertjax.inference.model import Model


class FaqPipeline:
    """Scores each request's queries against its own support set. The arguments are `FaqPreprocessor`'s."""

    def __init__(self, model: Model | PathName, *, max_length: int | None = None, **keys: str | bool) -> None:
        self.preprocessor = FaqPreprocessor(model, max_length=max_length, **keys)

    def __call__(self, request: Mapping[str, Any]) -> dict[str, list[list[dict[str, Any]]]]:
        """`{"output": [[{"label": ..., "score": ...}, ...], ...]}`: for each query, every label, best first."""
        read = self.preprocessor._read(request)
        return {
            "output": [
                [{"label": read.labels[way], "score": float(row[way])} for way in np.argsort(-row, kind="stable")]
                for row in (self._scores(read) if read.queries.size else ())
            ]
        }

    def _scores(self, read: Request) -> np.ndarray:
        encoder = self.preprocessor._encoder
        if encoder.task.network == "mgimn":
            tokens, support = encoder.token_vectors(read.sequences), read.support.reshape(len(read.labels), -1)
            return matching.mgimn_scores(encoder.heads, tokens, read.sequences.lengths, read.queries, support)
        vectors = encoder.vectors(read.sequences)
        queries, means = vectors[read.queries], prototypes(Examples(vectors[read.support], read.classes))
        if encoder.task.network == "relation":
            return matching.relation_scores(encoder.heads, queries, means)
        return unit(queries) @ unit(means).T
