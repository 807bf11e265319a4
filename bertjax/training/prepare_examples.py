"""What `bertjax prepare task=...` does: shuffle examples through the disk, and tokenize them a shard at a time."""

import dataclasses
import itertools
import json
import math
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bertjax.base import storage
from bertjax.base.drafts import remove_drafts
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.notices import progress_bar
from bertjax.core.data_config import Listed
from bertjax.core.registry import find_task
from bertjax.core.run_config import RunConfig
from bertjax.core.task import Record
from bertjax.data import vocabulary
from bertjax.data.corpus.prepare import list_files
from bertjax.data.example_shards import MANIFEST, ExampleFolder, Shard
from bertjax.data.prepared import Prepared
from bertjax.data.sequences import Sequences, report_truncation
from bertjax.tasks.base import each_example, strings_in
from bertjax.tasks.stored import store_task
from bertjax.training.datasets import tokenize, tokenizing_settings
from bertjax.training.start import Start, read_start

_RECORDS_A_SHARD, _CHARACTERS_A_SHARD = 2**16, 2**25
_RECORDS_DEALT_AT_ONCE = 2**13
_SPOOL = ".shuffling"
_Marked = tuple[Record, bool]
"""With whether it has a label"""


def prepare_examples(files: Sequence[str], destination: str, model: str, run: RunConfig) -> dict[str, float]:
    """Gives the counts. Shards that an earlier attempt finished are kept."""
    if find_task(str(run.task)).draws_own_batches:
        raise BertjaxError(
            f"task={run.task} draws each batch from all its examples, so it trains on the files themselves"
        )
    if run.data.eval_share or run.train.batch_by_source:
        raise BertjaxError("data.eval_share and train.batch_by_source are not for prepare; a folder is one source")
    start = read_start(dataclasses.replace(run, model=model, data=dataclasses.replace(run.data, train=tuple(files))))
    if start.sources.folders:
        raise BertjaxError(f"{files[0]} is prepared already")
    folder = _claim(storage.as_path(destination), start, files)
    vocabulary.write(folder.path, start.featurizer.tokenizer)
    paths = [folder.path / f"{number:05}.npz" for number in range(_count_shards(start))]
    with file_errors("write", folder.path), _spool(folder.path) as spool:
        present = storage.sizes_in(folder.path)
        _deal(_each(start), [None if path.name in present else spool / path.name for path in paths], run.train.seed)
        shards = [
            Shard.found(path) if path.name in present else Shard.write(path, _tokenize(start, spool / path.name))
            for path in progress_bar(iterable=paths, unit="shard")
        ]
    (folder := dataclasses.replace(folder, shards=tuple(shards))).write()
    counts = Prepared([folder], run.data.pack, by_source=False).summary()
    report_truncation(counts["truncated"], "examples", start.featurizer)
    return counts | {"shards": len(shards)}


def _claim(path: Path, start: Start, files: Sequence[str]) -> ExampleFolder:
    """Start in an empty folder, or check that the one there is being made from the same things."""
    data = start.config.data
    listed = list_files([*files, *map(str, data.corpus), *map(str, data.queries)])
    inputs = {"input files": [(Path(file.name).name, file.size, file.stamp) for file in listed]}
    inputs |= {f"data.{key}": getattr(data, key) for key in ("text", "text_pair", "label", "encoding")}
    found = [store_task(start.task), tokenizing_settings(start), inputs | {"train.seed": start.config.train.seed}]
    folder = ExampleFolder(path, *json.loads(json.dumps(found)))
    with file_errors("write", path):
        remove_drafts(path)
        names = storage.names_in(path)
    if MANIFEST in names:
        earlier = ExampleFolder.read(path)
        before = earlier.settings | earlier.inputs
        if changed := [key for key, value in (folder.settings | folder.inputs).items() if before.get(key) != value]:
            raise BertjaxError(f"{path} was prepared with other {', '.join(changed)}; choose another folder")
    elif names:
        raise BertjaxError(f"{path} holds other files; choose a new or empty folder")
    else:
        folder.write()
    return folder


@contextmanager
def _spool(folder: Path) -> Iterator[Path]:
    """A private folder, beside the shards where it can be, as the system's may lie in memory."""
    for name in storage.names_in(folder):
        if name.startswith(_SPOOL):
            storage.remove(folder / name)
    with tempfile.TemporaryDirectory(prefix=_SPOOL, dir=None if storage.is_remote(folder) else folder) as scratch:
        yield Path(scratch)


def _each(start: Start) -> Iterator[_Marked]:
    data = start.config.data
    if start.sources.train:
        for record in each_example(start.task, start.sources.train, data):
            yield record, True
    if start.teacher:
        for record in start.teacher.read_unlabelled(start.task, start.sources.unlabelled, data):
            yield record, False


def _count_shards(start: Start) -> int:
    records = characters = 0
    for record, _ in _each(start):
        records, characters = records + 1, characters + sum(map(len, strings_in(record.text)))
    size = max(records / _RECORDS_A_SHARD, characters / _CHARACTERS_A_SHARD) * (1 + start.config.distill.copies)
    return max(min(math.ceil(size), records), 1)


def _deal(records: Iterator[_Marked], piles: Sequence[Path | None], seed: int) -> None:
    """Each round gives every pile one record, in a new order. So a sorted file makes shards that are alike."""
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
    marked: list[_Marked] = []
    with pile.open("rb") as file:
        while file.peek(1):
            marked += pickle.load(file)
    pile.unlink()
    sides = ([record for record, has_label in marked if has_label == wanted] for wanted in (True, False))
    labelled, unlabelled = ((Listed(records, "the examples", is_read=True),) if records else () for records in sides)
    data = tokenize(start, labelled, unlabelled)
    if not isinstance(data, Sequences):
        raise BertjaxError(f"task={start.task.name} builds a data set of its own kind, which cannot be prepared")
    return start.task.as_shard(data)
