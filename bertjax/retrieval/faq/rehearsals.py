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
    """Rehearse the tuning on this data, and return the tuned model's record.

    `earlier` is the record of the model that tuning started from. No rehearsal could forget what that had seen.
    """
    all_digests = digests(record.text for record in data.records)
    examples = np.flatnonzero([not is_made_up(record) for record in data.records])
    example_digests = all_digests[examples]
    classes = data.classes[examples]
    sequences = data.take(examples).sequences

    masks = _held_out_masks(example_digests, classes, np.isin(example_digests, earlier.tuned_on))
    outcomes = [earlier.outcomes]
    for number, is_held_out in enumerate(masks, 1):
        status(f"rehearsal {number} of {len(masks)}: tuning without {is_held_out.sum():,} examples, to score those")
        kept = np.delete(np.arange(len(all_digests)), examples[is_held_out])
        vectors = rehearse(data.take(kept), sequences)["vector"]
        if not np.isfinite(vectors).all():
            raise BertjaxError("tuning diverged in a rehearsal; lower train.learning_rate, and choose another output")
        outcomes.append(_outcomes(Examples(vectors, classes), example_digests, is_held_out))
    return HeldOut(np.union1d(earlier.tuned_on, all_digests), np.concatenate(outcomes))


def _held_out_masks(text_digests: np.ndarray, classes: np.ndarray, was_seen: np.ndarray) -> list[np.ndarray]:
    """Mark the examples that each rehearsal leaves out. Every label keeps some, and copies of a text stay together."""
    _, distinct, copy_of = np.unique(text_digests, return_index=True, return_inverse=True)
    distinct_classes = classes[distinct]
    label_has_others = np.bincount(distinct_classes)[distinct_classes] > 1
    can_go = label_has_others & ~was_seen[distinct]
    order = np.argsort(distinct_classes, kind="stable")  # within a label, the digests have shuffled them
    order = order[can_go[order]]
    part = np.full(len(distinct), -1)
    part[order] = np.arange(len(order)) % _PARTS
    masks: list[np.ndarray] = []
    for number in range(min(_PARTS, len(order))):
        if np.sum(masks) < _ENOUGH:
            masks.append(part[copy_of] == number)
    return masks


def _outcomes(examples: Examples, text_digests: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """Return how an index would answer each held-out example, were it not among its examples."""
    places = selection.fold_places(examples, is_held_out)
    scored = np.concatenate([np.zeros(0, int), *(held_out for _, held_out in places)])
    outcomes = np.zeros(len(scored), OUTCOME)
    outcomes["text"] = text_digests[scored]
    for column, name in enumerate(METHODS):
        # Past the most labels that "auto" probes, prototypes stand in for a probe. Their best score is the same.
        method = selection.candidates("auto" if name == "probe" else name, examples)[0]
        trial = selection.try_method(method, examples, places, examples.vectors[:0])
        outcomes["score"][:, column] = trial.best_scores
        outcomes["is_right"][:, column] = trial.is_right
    return outcomes
