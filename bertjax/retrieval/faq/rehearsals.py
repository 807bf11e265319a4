"""Which examples each rehearsal of a tuning leaves out, and how they then fare."""

from collections.abc import Callable

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.core.task import Dataset, Readout
from bertjax.retrieval.faq import selection
from bertjax.retrieval.faq.episodes import Episodes
from bertjax.retrieval.faq.held_out import OUTCOME, HeldOut, digests
from bertjax.retrieval.faq.ranking import METHODS, Examples
from bertjax.retrieval.faq.support_sets import is_made_up

_PARTS = 3
_ENOUGH = 1000  # held-out examples, with which the share that a threshold turns away is known to about 0.8 points


def measure(data: Episodes, earlier: HeldOut, rehearse: Callable[[Dataset, Dataset], Readout]) -> HeldOut:
    """`earlier` is of the model that tuning started from. No rehearsal could forget what that had seen."""
    texts = digests(record.text for record in data.records)
    examples = np.flatnonzero([not is_made_up(record) for record in data.records])
    classes, asked = data.classes[examples], data.take(examples).sequences
    parts = _parts(texts[examples], classes, np.isin(texts[examples], earlier.tuned_on))
    outcomes = [earlier.outcomes]
    for number, is_held_out in enumerate(parts, 1):
        status(f"rehearsal {number} of {len(parts)}: tuning without {is_held_out.sum():,} examples, to score those")
        kept = np.delete(np.arange(len(texts)), examples[is_held_out])
        vectors = rehearse(data.take(kept), asked)["vector"]
        if not np.isfinite(vectors).all():
            raise BertjaxError("tuning diverged in a rehearsal; lower train.learning_rate, and choose another output")
        outcomes.append(_outcomes(Examples(vectors, classes), texts[examples], is_held_out))
    return HeldOut(np.union1d(earlier.tuned_on, texts), np.concatenate(outcomes))


def _parts(texts: np.ndarray, classes: np.ndarray, was_seen: np.ndarray) -> list[np.ndarray]:
    """A mask of the examples for each rehearsal. Every label keeps some, and texts of one digest stay together."""
    _, distinct, copy_of = np.unique(texts, return_index=True, return_inverse=True)
    order = np.argsort(classes[distinct], kind="stable")  # within a label, the digests have shuffled them
    can_go = (np.bincount(classes[distinct])[classes[distinct]] > 1) & ~was_seen[distinct]
    order = order[can_go[order]]
    part = np.full(len(distinct), -1)
    part[order] = np.arange(len(order)) % _PARTS
    masks: list[np.ndarray] = []
    for number in range(min(_PARTS, len(order))):
        if np.sum(masks) < _ENOUGH:
            masks.append(part[copy_of] == number)
    return masks


def _outcomes(examples: Examples, texts: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """As an index would answer each held-out example, were it not among its examples."""
    places = selection.fold_places(examples, is_held_out)
    which = np.concatenate([np.zeros(0, int), *(held_out for _, held_out in places)])
    outcomes = np.zeros(len(which), OUTCOME)
    outcomes["text"] = texts[which]
    for column, name in enumerate(METHODS):
        # Past the most labels that "auto" probes, prototypes stand in for a probe. Their best score is the same.
        method = selection.candidates("auto" if name == "probe" else name, examples)[0]
        trial = selection.try_method(method, examples, places, examples.vectors[:0])
        outcomes["score"][:, column] = trial.best_scores
        outcomes["is_right"][:, column] = trial.is_right
    return outcomes
