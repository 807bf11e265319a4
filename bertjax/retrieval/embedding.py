"""A corpus to shards of vectors, in flat memory, on any number of hosts and attempts.

Each input file is cut into shards by its count of texts. That follows from the input alone, so hosts meet only at the
start and the end, and a run may resume on more or fewer of them.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.notices import notice, progress_bar, status
from bertjax.base.prefetch import prefetch
from bertjax.core import prompts
from bertjax.core.data_config import DataConfig
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.schema import flatten
from bertjax.core.task import Record
from bertjax.core.tokenizer import characters
from bertjax.data import vocabulary
from bertjax.data.corpus.prepare import InputFile, list_files
from bertjax.data.ragged import digest
from bertjax.inference.model import Model
from bertjax.inference.predictor import compute_dtype
from bertjax.parallel import hosts
from bertjax.readers import collection
from bertjax.readers.columns import EMPTY, REPEATED
from bertjax.readers.rows import Skipped, with_skipped
from bertjax.readers.sources import find_sources
from bertjax.retrieval.shards import Place, ShardFolder, fingerprint, prompt_of
from bertjax.retrieval.vectors import finite
from bertjax.training.output import holding

_READ_RECORDS, _READ_CHARACTERS, _READS_AHEAD = 2048, 2**18, 8  # together, about one of the predictor's chunks
_LAST_WAIT = 7 * 24 * 3600  # shares may be very unequal, and a host that dies is noticed by its heartbeat


class Share(NamedTuple):
    """Hosts take turns at files. With too few to go round, several read each file, and take turns at its shards."""

    files: range
    turn: int
    turns: int

    @classmethod
    def of(cls, host: int, host_count: int, files: int) -> Self:
        teams = min(host_count, files)
        turn, team = divmod(host, teams)
        return cls(range(team, files, teams), turn, len(range(team, host_count, teams)))


def embed_corpus(
    model: Model,
    name: str,
    output: Path,
    data: DataConfig,
    *,
    precision: str,
    shard_size: int,
    id_column: str | None,
    prompt: str | None = None,
) -> int:
    """Write the shards that `output` lacks, and give the count of all its vectors. Every host must call it alike.

    Without a `prompt`, which is a name or a text, the texts get the one that `search` gives to documents.
    """
    with hosts.together("finding the input"):
        text = _document_prompt(model.pooling, output) if prompt is None else prompts.text_of(model.pooling, prompt)
        model = replace(model, pooling=replace(model.pooling, prompts=(("document", text),), prompt="document"))
        files = list(list_files([name]))
        settings = _settings(model, data) | {"precision": precision, "shard_size": shard_size, "id_column": id_column}
    hosts.check_same(settings | {"input": fingerprint([(Path(file.name).name, file.size) for file in files])})
    share = Share.of(jax.process_index(), jax.process_count(), len(files))
    folder = ShardFolder(output, settings | {"input": _identify_input(files, share)})
    hosts.from_leader("looking at the output folder", folder.check_is_ours)
    with holding(output) as check_lock:
        hosts.from_leader("claiming the output folder", folder.claim)
        with hosts.together("finding the finished shards"):
            backlog = Backlog(folder, files, share, data)
        _write(folder, _embedded(model, _read_ahead(iter(backlog)), data))
        counts = _from_all("its shards", backlog.counts, files)
        check_lock()
        hosts.from_leader("finishing the output folder", lambda: folder.write_manifest(counts))
    return sum(counts)


def _document_prompt(pooling: Pooling, output: Path) -> str:
    """Shards once got the default prompt, and a folder that was begun so must be finished so."""
    text, default = prompts.for_pairs(pooling)[1], prompts.text_of(pooling)
    if text == default or prompt_of(output) != default:
        return text
    notice(f"{output} was begun with the prompt {default!r} and keeps it; for that of documents, choose another folder")
    return default


class Backlog:
    """This host's texts whose shards are not there yet. Each one's label is its shard's place and its id."""

    def __init__(self, folder: ShardFolder, files: Sequence[InputFile], share: Share, data: DataConfig) -> None:
        self._folder, self._files, self._share, self._data = folder, files, share, data
        self._present = folder.present()
        self.counts: dict[int, int] = {}
        """Of all the texts in each of its files, once that has been gone through"""
        if finished := sum(name.endswith(".npz") for name in self._present):
            status(f"resuming: {finished:,} shards are finished")

    def __iter__(self) -> Iterator[Record]:
        for file in self._share.files:
            count = self._folder.noted_count(file)
            if count is None or any(map(self._is_due, self._folder.places(file, count))):
                yield from self._read(file)
            else:
                self.counts[file] = count

    def _read(self, file: int) -> Iterator[Record]:
        name, settings, count = self._files[file].name, self._folder.settings, 0
        prefix = f"{file}:" if len(self._files) > 1 else ""
        documents = read_documents(name, self._data, settings["id_column"], prefix)
        for number, first in enumerate(documents):
            place = Place(file, number)
            is_due = self._is_due(place)
            for record in itertools.chain([first], itertools.islice(documents, settings["shard_size"] - 1)):
                count += 1
                if is_due:
                    yield record._replace(label=(place, record.label))
        self.counts[file] = count
        if self._share.turn == 0:
            self._folder.note_count(file, count)

    def _is_due(self, place: Place) -> bool:
        return place.number % self._share.turns == self._share.turn and place.name not in self._present


def read_documents(name: str, data: DataConfig, id_column: str | None = None, prefix: str = "") -> Iterator[Record]:
    """As `search` reads a corpus, with each id as a label. A row that has none gets `prefix` and its number."""
    for source in find_sources([name], data.encoding):
        rows = with_skipped(collection.read_entries(source, data, id_column, is_corpus=True))
        # Only `data.skip_bad_rows` reports blank lines, and a resume that turns it on must number the rows alike.
        counted = (row for row in rows if not (isinstance(row, Skipped) and row.error.endswith((EMPTY, REPEATED))))
        for number, row in enumerate(counted):
            if not isinstance(row, Skipped):
                given, text = row.text
                yield Record(text, given or f"{prefix}{number}", row.origin)


def _read_ahead(records: Iterator[Record]) -> Iterator[Record]:
    """The predictor draws its records between batches, so parsing and downloads would leave the devices idle."""

    def next_few() -> list[Record]:
        few, size = [], 0
        for record in records:
            few.append(record)
            size += characters(record.text)
            if len(few) == _READ_RECORDS or size >= _READ_CHARACTERS:
                break
        return few

    return itertools.chain.from_iterable(prefetch(iter(next_few, []), _READS_AHEAD))


def _embedded(model: Model, records: Iterable[Record], data: DataConfig) -> Iterator[tuple[Place, str, np.ndarray]]:
    """One stream for all shards, so that the devices do not run dry between them."""
    labels: deque[tuple[Place, str]] = deque()

    def remembered(record: Record) -> Record:
        labels.append(record.label)
        return Record(record.text, None, record.origin)

    with progress_bar(unit=" texts", unit_scale=True, disable=not hosts.is_leader()) as bar:
        for block in map(finite, model.embedder(data).blocks(map(remembered, records))):
            yield from ((*labels.popleft(), vector) for vector in block)
            bar.update(len(block))


def _write(folder: ShardFolder, rows: Iterable[tuple[Place, str, np.ndarray]]) -> None:
    """Each shard is quantized and written while the next is computed."""
    with ThreadPoolExecutor(1, "bertjax-write") as writer:
        writing: Future[None] = writer.submit(lambda: None)
        for place, shard in itertools.groupby(rows, lambda row: row[0]):
            _, ids, vectors = zip(*shard, strict=True)
            writing.result()
            writing = writer.submit(folder.write, place, ids, vectors)
        writing.result()


def _settings(model: Model, data: DataConfig) -> dict[str, Any]:
    """What a vector depends on, besides its text."""
    featurizer, prompt = model.featurizer(data), prompts.text_of(model.pooling)
    dtype = compute_dtype(model.compute, model.config, jax.local_devices()[0])
    # Defaults are left out, so that a field which a later version adds does not stop a run from resuming.
    config = {key: value for key, value in vars(model.config).items() if value != getattr(ModelConfig, key, None)}
    weights = {name: digest(np.asarray(leaf, np.float32)) for name, leaf in flatten(model.params).items()}
    return {
        "model": fingerprint([config, weights]),
        "tokenizer": fingerprint([vocabulary.identify(featurizer.tokenizer), featurizer.tokenizer.truncation_side]),
        "pooling": fingerprint(replace(model.pooling, prompts=(), prompt="", similarity="cosine").stored()),
        "prompt": prompt,
        "dimensions": model.embedding_size,
        "compute.dtype": dtype,
        "data.max_length": featurizer.max_length,
        **{f"data.{key}": getattr(data, key) for key in ("text", "text_pair", "encoding")},
    }


def _identify_input(files: Sequence[InputFile], share: Share) -> str:
    """By content, since hosts may have copies of their own. A bucket's object goes by its generation."""

    def stamp(file: InputFile) -> str:
        if storage.is_remote(file.name):
            return file.stamp
        with file_errors("read", file.name), next(find_sources([file.name])).path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    stamps = _from_all("reading the input", {file: stamp(files[file]) for file in share.files}, files)
    return fingerprint([[Path(file.name).name for file in files], stamps])


def _from_all(topic: str, own: dict[int, Any], files: Sequence[InputFile]) -> list[Any]:
    """A value for each file, from the hosts that read it."""
    merged: dict[int, Any] = {}
    for file, value in itertools.chain(*hosts.exchange(topic, list(own.items()), _LAST_WAIT)):
        if merged.setdefault(file, value) != value:
            raise BertjaxError(f"the hosts' copies of {files[file].name} differ; give every host the same")
    return [merged[file] for file in range(len(files))]
