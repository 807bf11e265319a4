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
_BLAS = ThreadpoolController().select(user_api="blas")
_BLAS_LOCK = threading.Lock()


class Method(NamedTuple):
    """A way to score labels, with its hyperparameters."""

    name: str
    penalty: float = 0.0
    """A probe has this L2 penalty, which is 1 / C."""
    nearness: float = 0.0
    """A probe adds this much of the cosine to a label's nearest example to its logit."""
    whitening: float = 0.0
    """A probe discounts the directions in which one label's examples differ this far, from 0 to below 1."""


class Examples(NamedTuple):
    """The vectors of some texts, and the number of each one's label."""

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
    """A probe's weights are `[width + 1, classes]`, with the biases last"""

    @classmethod
    def fit(cls, examples: Examples, method: Method) -> Self:
        """Fit the method to the examples. Only a probe has weights to learn."""
        if method.name != "probe":
            return cls(examples, method)
        inputs = _whitener(examples, method.whitening)(examples.vectors)
        return cls(examples, method, _fit_probe(examples._replace(vectors=inputs), method.penalty))

    @functools.cached_property
    def classes(self) -> np.ndarray:
        return np.unique(self.examples.classes)

    def scores(self, queries: np.ndarray) -> np.ndarray:
        """Return each query's score for each class."""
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
        closest = np.maximum(cosines.max(1, keepdims=True), 1e-6)
        return closest * np.exp(logits - logits.max(1, keepdims=True))

    def nearest_example(self, query: np.ndarray, column: int) -> int:
        """Return the index of the example of that class that is closest to the query."""
        first, last = self._edges[column : column + 2]
        return int(self._order[first + (self._units[first:last] @ query).argmax()])

    def _nearest(self, queries: np.ndarray, examples: np.ndarray) -> np.ndarray:
        """Return each query's largest product in each class, for examples that are sorted by class."""
        return np.maximum.reduceat(_products(queries, examples), self._edges[:-1], axis=1)

    @functools.cached_property
    def _whiten(self) -> Callable[[np.ndarray], np.ndarray]:
        return _whitener(self.examples, self.method.whitening)

    @functools.cached_property
    def _whitened(self) -> np.ndarray:
        return self._whiten(self._units)

    @functools.cached_property
    def _order(self) -> np.ndarray:
        """The order that sorts the examples by class."""
        return np.argsort(self.examples.classes, kind="stable")

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """Where each class begins in that order, and where the last one ends."""
        return offsets_of(np.unique(self.examples.classes, return_counts=True)[1])

    @functools.cached_property
    def _units(self) -> np.ndarray:
        """The examples' unit vectors, in that order."""
        return unit(self.examples.vectors[self._order])

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        return unit(prototypes(self.examples))


def prototypes(examples: Examples) -> np.ndarray:
    """Return each class's mean vector."""
    counts = np.unique(examples.classes, return_counts=True)[1]
    by_class = examples.vectors[np.argsort(examples.classes, kind="stable")]
    sums = np.add.reduceat(by_class, offsets_of(counts)[:-1])
    return sums / counts[:, None].astype(np.float32)


def _products(queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # One query is not worth waking BLAS's threads, which would then spin while the encoder reads the next.
    if len(queries) == 1:
        return np.einsum("qw,ew->qe", queries, rows)
    return queries @ rows.T


def _whitener(examples: Examples, strength: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return the map that whitens vectors by the covariance within labels, shrunk toward the identity."""
    if not strength:
        return unit
    units = unit(examples.vectors)
    labels = np.unique(examples.classes, return_inverse=True)[1]
    residuals = units - prototypes(Examples(units, labels))[labels]
    variances, axes = np.linalg.eigh((residuals.T @ residuals).astype(np.float64))
    shrunk = strength * variances / max(variances.mean(), _LEAST_VARIANCE) + 1 - strength
    # The symmetric root does not depend on the signs of the axes, so a stored probe still fits it.
    root = (axes / np.sqrt(shrunk) @ axes.T).astype(np.float32)
    return functools.partial(_whiten_by, units.mean(0), root)  # an index can be pickled, and a closure cannot


def _whiten_by(center: np.ndarray, root: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return unit(_products(unit(vectors) - center, root))


def _fit_probe(examples: Examples, penalty: float) -> np.ndarray:
    """Fit a logistic regression in which each class weighs the same, however many examples someone wrote for it."""
    _, labels, counts = np.unique(examples.classes, return_inverse=True, return_counts=True)
    weights = (len(labels) / len(counts) / counts).astype(np.float32)[labels]
    # Encoders differ in how far their vectors spread. Standardized, one penalty suits them all.
    units = unit(examples.vectors)
    center = units.mean(0)
    spread = max(float(np.linalg.norm(units - center)) / len(units) ** 0.5, 1e-4)
    inputs = np.pad((units - center) / spread, ((0, 0), (0, 1)), constant_values=1)  # ones, for the biases
    rows = np.arange(len(labels))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        probe = flat.reshape(-1, len(counts)).astype(np.float32)
        log_probs = special.log_softmax(inputs @ probe, axis=1)
        errors = np.exp(log_probs)
        errors[rows, labels] -= 1
        loss = -weights @ log_probs[rows, labels] + penalty / 2 * np.square(probe).sum()
        gradient = inputs.T @ (errors * weights[:, None]) + penalty * probe
        return float(loss), gradient.ravel().astype(np.float64)

    start = np.zeros(inputs.shape[1] * len(counts))
    # NumPy and SciPy each have a pool of threads that spin between calls. Taking turns, they are many times slower.
    with _BLAS_LOCK, _BLAS.limit(limits=1):
        fit = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": _PROBE_ITERATIONS})
    # The standardization is folded into the weights.
    probe = fit.x.reshape(-1, len(counts))
    kernel = probe[:-1] / spread
    biases = probe[-1] - center @ kernel
    return np.vstack([kernel, biases]).astype(np.float32)
