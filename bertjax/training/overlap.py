"""The evaluation examples that training has too, and the scores without them."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jax.sharding import Mesh

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, quiet
from bertjax.core.data_config import Parsed
from bertjax.core.registry import BUILT_IN
from bertjax.core.schema import Params
from bertjax.core.task import Dataset, Record
from bertjax.data.prepared import Prepared
from bertjax.data.sequences import Sequences
from bertjax.tasks.base import Task
from bertjax.training.build import Setup
from bertjax.training.splitting import identity


def describe(setup: Setup, training: Dataset, held_out: Dataset | None, params: Params, mesh: Mesh) -> dict[str, Any]:
    """The `overlap` entry of results.json, or nothing if there is none."""
    records: Sequence[Record] = getattr(held_out, "records", ())
    if not records or setup.held_from:
        return {}
    is_seen = _are_seen(setup, training, records)
    if not any(is_seen):
        return {}
    others = [record for record, seen in zip(records, is_seen, strict=True) if not seen]
    scores = _scores(setup, others, params, mesh)
    count = f"{sum(is_seen):,} of the {len(records):,} evaluation examples"
    first = records[is_seen.index(True)].origin
    consequence = "results.json also has the scores without them" if scores else "the scores may be too high"
    notice(f"{count} are also in the training data, the first at {first}, so {consequence}")
    return {"overlap": {"in_training": sum(is_seen), "eval_without_them": scores}}


def _are_seen(setup: Setup, training: Dataset, records: Sequence[Record]) -> list[bool]:
    if isinstance(training, Prepared):
        return _are_in_shards(setup.task.featurize(records, setup.featurizer), training)
    seen = {identity(setup.task.name, record) for record in getattr(training, "records", ())}
    return [identity(setup.task.name, record) in seen for record in records]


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


def _scores(setup: Setup, records: list[Record], params: Params, mesh: Mesh) -> dict[str, float]:
    """Empty where too few are left to score, or a user's task builds its data from files alone."""
    takes_records = setup.task.name in BUILT_IN or type(setup.task).dataset is Task.dataset
    if not (records and takes_records):
        return {}
    data = dataclasses.replace(setup.run.data, eval=(Parsed(records, "the examples that training lacks"),))
    narrowed = dataclasses.replace(setup, run=dataclasses.replace(setup.run, data=data), held_from=setup.run.data.eval)
    with quiet(), suppress(BertjaxError):
        return narrowed.evaluate(params, narrowed.to_score(data.eval), mesh)
    return {}
