"""The evaluation examples that training has too, and the scores without them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, quiet
from bertjax.core.schema import Params
from bertjax.core.task import Record
from bertjax.data.prepared import Prepared
from bertjax.data.sequences import Sequences
from bertjax.training.build import Run
from bertjax.training.datasets import HeldOut, read_held_out
from bertjax.training.sources import folded


def describe(run: Run, held_out: HeldOut, params: Params) -> dict[str, Any]:
    """Return the `overlap` entry of results.json, or nothing if there is no overlap."""
    records: Sequence[Record] = getattr(held_out.dataset, "records", ())
    if not records or run.config.data.eval_share:
        return {}
    is_seen = _are_seen(run, records)
    if not any(is_seen):
        return {}
    others = [record for record, seen in zip(records, is_seen, strict=True) if not seen]
    scores = _scores(run, others, params)
    count = f"{sum(is_seen):,} of the {len(records):,} evaluation examples"
    first = records[is_seen.index(True)].origin
    consequence = "results.json also has the scores without them" if scores else "the scores may be too high"
    notice(f"{count} are also in the training data, the first at {first}, so {consequence}")
    return {"overlap": {"in_training": sum(is_seen), "eval_without_them": scores}}


def _are_seen(run: Run, records: Sequence[Record]) -> list[bool]:
    task = run.start.task
    if isinstance(run.train_data, Prepared):
        return _are_in_shards(task.featurize(records, run.start.featurizer), run.train_data)
    seen = {folded(task.example_texts(record)) for record in getattr(run.train_data, "records", ())}
    return [folded(task.example_texts(record)) in seen for record in records]


def _are_in_shards(evaluation: Sequences, training: Prepared) -> list[bool]:
    """Shards keep tokens and no text. A record is in them if each of its examples, such as its windows, is."""
    digests = list(_digests(evaluation))
    absent = set(digests)
    for shard in training.shards():
        absent.difference_update(_digests(shard))
    is_found = np.array([digest not in absent for digest in digests])
    if evaluation.grouped:
        return is_found.tolist()
    return np.logical_and.reduceat(is_found, evaluation.record_offsets[:-1]).tolist()


def _digests(data: Sequences) -> Iterator[bytes]:
    """One for each example."""
    edges = data.offsets[data.record_offsets] if data.grouped else data.offsets
    for tokens in np.split(data.token_ids.astype(np.int32), edges[1:-1]):
        yield hashlib.blake2b(tokens.tobytes(), digest_size=16).digest()


def _scores(run: Run, records: list[Record], params: Params) -> dict[str, float]:
    """Score these records. The result is empty where too few are left, or the task builds its data from files alone."""
    with quiet(), suppress(BertjaxError):
        if records and (held_out := read_held_out(run.start, only=records)):
            return run.evaluate(params, held_out).metrics
    return {}
