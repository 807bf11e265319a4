"""How a model's vectors are compared, as sentence-transformers defines each way."""

from typing import Literal

import numpy as np

Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


def paired_scores(similarity: Similarity, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Score each vector with the one at its place in `second`. Distances are negated, so higher is closer."""
    if similarity == "euclidean":
        return -np.linalg.norm(first - second, axis=-1)
    if similarity == "manhattan":
        return -np.abs(first - second).sum(-1)
    products = (first * second).sum(-1)
    if similarity == "dot":
        return products
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return products / np.maximum(lengths, 1e-12)
