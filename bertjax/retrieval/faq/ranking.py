"""Scoring a support set's labels for query vectors, in NumPy. Every score is at most 1, and falls off topic."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special
from threadpoolctl import ThreadpoolController

from bertjax.data.ragged import offsets_of
from bertjax.retrieval.vectors import unit

METHODS = ("prototype", "nearest", "probe")
_PROBE_ITERATIONS = 40
_LEAST_VARIANCE = 1e-8  # below it, a label's examples differ only by rounding
_BLAS, _BLAS_LOCK = ThreadpoolController().select(user_api="blas"), threading.Lock()


class Method(NamedTuple):
    name: str
    penalty: float = 0.0
    """A probe's L2 penalty: 1 / C"""
    nearness: float = 0.0
    """How much of the cosine to a label's nearest example a probe adds to its logit"""
    whitening: float = 0.0
    """How far a probe discounts the directions in which one label's examples differ, from 0 to below 1"""


class Examples(NamedTuple):
    vectors: np.ndarray
    classes: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Examples":
        return Examples(self.vectors[which], self.classes[which])


@dataclass(frozen=True, eq=False)
class Ranker:
    """A method fitted to examples. The columns of its scores are their distinct `classes`, ascending."""

    examples: Examples
    method: Method
    probe: np.ndarray | None = None
    """`[width + 1, classes]`, with the biases last"""

    @classmethod
    def fit(cls, examples: Examples, method: Method) -> Self:
        if method.name != "probe":
            return cls(examples, method)
        inputs = _whitener(examples, method.whitening)(examples.vectors)
        return cls(examples, method, _fit_probe(examples._replace(vectors=inputs), method.penalty))

    @functools.cached_property
    def classes(self) -> np.ndarray:
        return np.unique(self.examples.classes)

    def scores(self, queries: np.ndarray) -> np.ndarray:
        queries = unit(queries)
        if self.method.name == "nearest":
            return self._nearest(queries, self._units)
        cosines = queries @ self._directions.T
        if self.probe is None:
            return cosines
        # A probe ranks well, but is as sure of a question that is off topic. The closest prototype tells those apart.
        inputs = self._whiten(queries)
        logits = inputs @ self.probe[:-1] + self.probe[-1]
        if self.method.nearness:
            logits += self.method.nearness * self._nearest(inputs, self._whitened)
        return np.maximum(cosines.max(1, keepdims=True), 1e-6) * np.exp(logits - logits.max(1, keepdims=True))

    def nearest_example(self, query: np.ndarray, column: int) -> int:
        first, last = self._edges[column : column + 2]
        return int(self._order[first + (self._units[first:last] @ query).argmax()])

    def _nearest(self, queries: np.ndarray, examples: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(_products(queries, examples), self._edges[:-1], axis=1)

    @functools.cached_property
    def _whiten(self) -> Callable[[np.ndarray], np.ndarray]:
        return _whitener(self.examples, self.method.whitening)

    @functools.cached_property
    def _whitened(self) -> np.ndarray:
        return self._whiten(self._units)

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.examples.classes, kind="stable")

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return offsets_of(np.unique(self.examples.classes, return_counts=True)[1])

    @functools.cached_property
    def _units(self) -> np.ndarray:
        return unit(self.examples.vectors[self._order])

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        return unit(prototypes(self.examples))


def prototypes(examples: Examples) -> np.ndarray:
    """Each class's mean vector."""
    counts = np.unique(examples.classes, return_counts=True)[1]
    sums = np.add.reduceat(examples.vectors[np.argsort(examples.classes, kind="stable")], offsets_of(counts)[:-1])
    return sums / counts[:, None].astype(np.float32)


def _products(queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # One query is not worth waking BLAS's threads, which would then spin while the encoder reads the next.
    return np.einsum("qw,ew->qe", queries, rows) if len(queries) == 1 else queries @ rows.T


def _whitener(examples: Examples, strength: float) -> Callable[[np.ndarray], np.ndarray]:
    """To unit vectors in which the covariance within labels, shrunk toward a sphere's, is a sphere's."""
    if not strength:
        return unit
    units, labels = unit(examples.vectors), np.unique(examples.classes, return_inverse=True)[1]
    residuals = units - prototypes(Examples(units, labels))[labels]
    variances, axes = np.linalg.eigh((residuals.T @ residuals).astype(np.float64))
    shrunk = strength * variances / max(variances.mean(), _LEAST_VARIANCE) + 1 - strength
    # The symmetric root does not depend on the signs of the axes, so a stored probe still fits it.
    center, root = units.mean(0), (axes / np.sqrt(shrunk) @ axes.T).astype(np.float32)
    return functools.partial(_whiten_by, center, root)  # an index can be pickled, and a closure cannot


def _whiten_by(center: np.ndarray, root: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return unit(_products(unit(vectors) - center, root))


def _fit_probe(examples: Examples, penalty: float) -> np.ndarray:
    """Logistic regression in which each class weighs the same, however many examples someone wrote for it."""
    _, labels, counts = np.unique(examples.classes, return_inverse=True, return_counts=True)
    weights = (len(labels) / len(counts) / counts).astype(np.float32)[labels]
    # Encoders differ in how far their vectors spread. Standardized, one penalty suits them all.
    units = unit(examples.vectors)
    center = units.mean(0)
    spread = max(float(np.linalg.norm(units - center)) / len(units) ** 0.5, 1e-4)
    inputs, each = np.pad((units - center) / spread, ((0, 0), (0, 1)), constant_values=1), np.arange(len(labels))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        probe = flat.reshape(-1, len(counts)).astype(np.float32)
        log_probs = special.log_softmax(inputs @ probe, axis=1)
        errors = np.exp(log_probs)
        errors[each, labels] -= 1
        loss = -weights @ log_probs[each, labels] + penalty / 2 * np.square(probe).sum()
        return float(loss), (inputs.T @ (errors * weights[:, None]) + penalty * probe).ravel().astype(np.float64)

    start, options = np.zeros(inputs.shape[1] * len(counts)), {"maxiter": _PROBE_ITERATIONS}
    # NumPy and SciPy each have a pool of threads that spin between calls. Taking turns, they are many times slower.
    with _BLAS_LOCK, _BLAS.limit(limits=1):
        probe = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    probe = probe.reshape(-1, len(counts))
    kernel = probe[:-1] / spread
    return np.vstack([kernel, probe[-1] - center @ kernel]).astype(np.float32)
