"""What `bertjax prepare task=...` does: shuffle examples through the disk, and tokenize them a shard at a time."""

import dataclasses
import itertools
import json
import math
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.notices import progress_bar
from bertjax.base.shard_store import Document, ShardStore
from bertjax.core.data_config import Listed
from bertjax.core.registry import find_task
from bertjax.core.run_config import RunConfig
from bertjax.core.task import Record
from bertjax.data import vocabulary
from bertjax.data.corpus.prepare import list_files
from bertjax.data.example_shards import FORMAT, MANIFEST, ExampleFolder, Shard, kept_fields
from bertjax.data.prepared import Prepared
from bertjax.data.sequences import Sequences, report_truncation
from bertjax.tasks.base import each_example, strings_in
from bertjax.tasks.stored import store_task
from bertjax.training.datasets import tokenize, tokenizing_settings
from bertjax.training.start import Start, read_start

_RECORDS_A_SHARD = 2**16
_CHARACTERS_A_SHARD = 2**25
_RECORDS_DEALT_AT_ONCE = 2**13
_SPOOL = ".shuffling"
_Marked = tuple[Record, bool]
"""A record comes with whether it has a label."""


def prepare_examples(files: Sequence[str], destination: str, model: str, config: RunConfig) -> dict[str, float]:
    """Write the shards that no earlier attempt finished, and return the folder's counts."""
    if find_task(str(config.task)).draws_own_batches:
        raise BertjaxError(
            f"task={config.task} draws each batch from all its examples, so it trains on the files themselves"
        )
    if config.data.eval_share or config.train.batch_by_source:
        raise BertjaxError("data.eval_share and train.batch_by_source are not for prepare; a folder is one source")
    data = dataclasses.replace(config.data, train=tuple(files))
    start = read_start(dataclasses.replace(config, model=model, data=data))
    if start.sources.folders:
        raise BertjaxError(f"{files[0]} is prepared already")

    store = ShardStore(storage.as_path(destination), FORMAT)
    start = _as_begun(store, start)
    plan = _plan(start, files)
    with store.hold() as check_lock:
        store.claim(plan)
        vocabulary.write(store.path, start.featurizer.tokenizer)
        shards = _write_shards(store, start)
        check_lock()
        store.finish(plan | {"shards": [shard.entry._asdict() for shard in shards]})

    folder = ExampleFolder(store.path, plan["task"], plan["settings"], tuple(shards))
    counts = Prepared([folder], config.data.pack, by_source=False).summary()
    report_truncation(counts["truncated"], "examples", start.featurizer)
    return counts | {"shards": len(shards)}


def _as_begun(store: ShardStore, start: Start) -> Start:
    """Go on with the rules by which an earlier release began the folder, unless the config sets them."""
    if not store.has(MANIFEST):
        return start
    given = start.config.given_in(start.task.name)
    kept = kept_fields(store.read_plan(), start.task.name)
    fields = {name: value for name, value in kept.items() if name not in given}
    return dataclasses.replace(start, task=dataclasses.replace(start.task, **fields))


def _plan(start: Start, files: Sequence[str]) -> Document:
    """Return the manifest without its shards, as it will read back from JSON."""
    data = start.config.data
    listed = list_files([*files, *map(str, data.corpus), *map(str, data.queries)])
    inputs: Document = {"input files": [(Path(file.name).name, file.size, file.stamp) for file in listed]}
    for key in "text", "text_pair", "label", "encoding":
        inputs[f"data.{key}"] = getattr(data, key)
    inputs["train.seed"] = start.config.train.seed
    plan = {"task": store_task(start.task), "settings": tokenizing_settings(start), "inputs": inputs}
    return json.loads(json.dumps(plan)) | {"shards": []}


def _write_shards(store: ShardStore, start: Start) -> list[Shard]:
    """Deal the records to a pile for each missing shard, and then tokenize the piles. Return all the shards."""
    names = [f"{number:05}.npz" for number in range(_count_shards(start))]
    finished = store.names()
    shards = []
    with file_errors("write", store.path), _spool(store) as spool:
        piles = [None if name in finished else spool / name for name in names]
        _deal(_marked_records(start), piles, start.config.train.seed)
        for name in progress_bar(iterable=names, unit="shard"):
            if name in finished:
                shards.append(Shard.open(store.path / name))
            else:
                shards.append(Shard.write(store.path / name, _tokenize(start, spool / name)))
    return shards


@contextmanager
def _spool(store: ShardStore) -> Iterator[Path]:
    """Yield a private folder for the piles. Those that killed attempts left go first."""
    for name in store.names():
        if name.startswith(_SPOOL):
            storage.remove(store.path / name)
    with storage.scratch_in(store.path, _SPOOL) as spool:
        yield spool


def _marked_records(start: Start) -> Iterator[_Marked]:
    data = start.config.data
    if start.sources.train:
        for record in each_example(start.task, start.sources.train, data):
            yield record, True
    if start.teacher:
        for record in start.teacher.read_unlabelled(start.task, start.sources.unlabelled, data):
            yield record, False


def _count_shards(start: Start) -> int:
    """Read the input once, to find how many shards keep each within the limits on records and characters."""
    records = 0
    characters = 0
    for record, _ in _marked_records(start):
        records += 1
        characters += sum(map(len, strings_in(record.text)))
    needed = max(records / _RECORDS_A_SHARD, characters / _CHARACTERS_A_SHARD) * (1 + start.config.distill.copies)
    return max(min(math.ceil(needed), records), 1)


def _deal(records: Iterator[_Marked], piles: Sequence[Path | None], seed: int) -> None:
    """Give every pile one record a round, in a new order each time, so that a sorted file makes shards that are alike.

    The records of a pile that is None are dropped.
    """
    rng = np.random.default_rng(seed)
    turns = itertools.chain.from_iterable(rng.permutation(len(piles)).tolist() for _ in itertools.count())
    while chunk := list(itertools.islice(records, _RECORDS_DEALT_AT_ONCE)):
        hands = defaultdict[Path | None, list[_Marked]](list)
        for record, turn in zip(chunk, turns, strict=False):
            hands[piles[turn]].append(record)
        for pile, hand in hands.items():
            if pile:
                with pile.open("ab") as file:
                    pickle.dump(hand, file)


def _tokenize(start: Start, pile: Path) -> Sequences:
    """Turn a pile into a shard's examples, and delete it."""
    marked: list[_Marked] = []
    with pile.open("rb") as file:
        while file.peek(1):
            marked += pickle.load(file)
    pile.unlink()
    labelled = [record for record, has_label in marked if has_label]
    unlabelled = [record for record, has_label in marked if not has_label]
    data = tokenize(start, _as_sources(labelled), _as_sources(unlabelled))
    if not isinstance(data, Sequences):
        raise BertjaxError(f"task={start.task.name} builds a data set of its own kind, which cannot be prepared")
    return start.task.as_shard(data)


def _as_sources(records: list[Record]) -> tuple[Listed, ...]:
    if not records:
        return ()
    return (Listed(records, "the examples", is_read=True),)
