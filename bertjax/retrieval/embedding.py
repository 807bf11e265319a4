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
from typing import Any

import jax
import numpy as np

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.notices import notice, progress_bar, status
from bertjax.base.prefetch import prefetch
from bertjax.base.shard_store import Part, Share
from bertjax.core import prompts
from bertjax.core.data_config import DataConfig
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.schema import flatten
from bertjax.core.task import Record
from bertjax.core.tokenizer import characters
from bertjax.data import vocabulary
from bertjax.data.corpus.prepare import InputFile, list_files
from bertjax.data.ragged import digest, in_chunks
from bertjax.inference.model import Model
from bertjax.inference.predictor import compute_dtype
from bertjax.parallel import hosts
from bertjax.readers import collection
from bertjax.readers.columns import EMPTY, REPEATED
from bertjax.readers.rows import Skipped, with_skipped
from bertjax.readers.sources import find_sources
from bertjax.retrieval.shards import Place, ShardFolder, fingerprint, finished_shards, prompt_of
from bertjax.retrieval.vectors import finite
from bertjax.training.output import holding

# Together, the reads ahead are about one of the predictor's chunks.
_READ_RECORDS = 2048
_READ_CHARACTERS = 2**18
_READS_AHEAD = 8
_LAST_WAIT = 7 * 24 * 3600  # shares may be very unequal, and a host that dies is noticed by its heartbeat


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
    """Write the shards that `output` lacks, and return the count of all its vectors. Every host must call it alike.

    Without a `prompt`, which is a name or a text, the texts get the one that `search` gives to documents.
    """
    with hosts.together("finding the input"):
        if prompt is None:
            prompt_text = _document_prompt(model.pooling, output)
        else:
            prompt_text = prompts.text_of(model.pooling, prompt)
        pooling = replace(model.pooling, prompts=(("document", prompt_text),), prompt="document")
        model = replace(model, pooling=pooling)
        files = list(list_files([name]))
        settings = _settings(model, data) | {"precision": precision, "shard_size": shard_size, "id_column": id_column}
    hosts.check_same(settings | {"input": fingerprint([(Path(file.name).name, file.size) for file in files])})
    share = Share.in_teams(Part(jax.process_index(), jax.process_count()), len(files))
    folder = ShardFolder(output, settings | {"input": _identify_input(files, share)})

    # The hosts are one run, so their leader holds the folder for them all.
    hosts.from_leader("looking at the output folder", folder.store.check_is_ours)
    with holding(output) as check_lock:
        hosts.from_leader("claiming the output folder", folder.claim)
        with hosts.together("finding the finished shards"):
            backlog = Backlog(folder, files, share, data)
        _write(folder, _embedded(model, _read_ahead(iter(backlog)), data))
        counts = _from_all_hosts("its shards", backlog.counts, files)
        check_lock()
        hosts.from_leader("finishing the output folder", lambda: folder.finish(counts))
    return sum(counts)


def _document_prompt(pooling: Pooling, output: Path) -> str:
    """Return the prompt for documents. A folder that was begun with the model's default prompt keeps that one."""
    _, document = prompts.for_pairs(pooling)
    default = prompts.text_of(pooling)
    if document == default or prompt_of(output) != default:
        return document
    notice(f"{output} was begun with the prompt {default!r} and keeps it; for that of documents, choose another folder")
    return default


class Backlog:
    """This host's texts whose shards are not there yet. Each one's label is its shard's place and its id."""

    def __init__(self, folder: ShardFolder, files: Sequence[InputFile], share: Share, data: DataConfig) -> None:
        self._folder = folder
        self._files = files
        self._share = share
        self._data = data
        self._finished = finished_shards(folder.store)
        self.counts: dict[int, int] = {}
        """Each of this host's files gets its count of texts here, once it has been gone through."""
        if self._finished:
            status(f"resuming: {len(self._finished):,} shards are finished")

    def __iter__(self) -> Iterator[Record]:
        for file in self._share.inputs:
            count = self._folder.committed_count(file)
            if count is None or any(map(self._is_due, self._folder.places(file, count))):
                yield from self._read(file)
            else:
                self.counts[file] = count

    def _read(self, file: int) -> Iterator[Record]:
        settings = self._folder.settings
        prefix = f"{file}:" if len(self._files) > 1 else ""
        documents = read_documents(self._files[file].name, self._data, settings["id_column"], prefix)
        count = 0
        for number, first in enumerate(documents):
            place = Place(file, number)
            is_due = self._is_due(place)
            rest = itertools.islice(documents, settings["shard_size"] - 1)
            for record in itertools.chain([first], rest):
                count += 1
                if is_due:
                    yield record._replace(label=(place, record.label))
        self.counts[file] = count
        if self._share.turn == 0:
            self._folder.commit_count(file, count)

    def _is_due(self, place: Place) -> bool:
        return self._share.takes(place.file, place.number) and place.name not in self._finished


def read_documents(name: str, data: DataConfig, id_column: str | None = None, prefix: str = "") -> Iterator[Record]:
    """Read a corpus as `search` does, with each id as a label. A row that has none gets `prefix` and its number."""
    for source in find_sources([name], data.encoding):
        rows = with_skipped(collection.read_entries(source, data, id_column, is_corpus=True))
        # Only `data.skip_bad_rows` reports blank lines, and a resume that turns it on must number the rows alike.
        counted = (row for row in rows if not (isinstance(row, Skipped) and row.error.endswith((EMPTY, REPEATED))))
        for number, row in enumerate(counted):
            if not isinstance(row, Skipped):
                given_id, text = row.text
                yield Record(text, given_id or f"{prefix}{number}", row.origin)


def _read_ahead(records: Iterator[Record]) -> Iterator[Record]:
    """Read in a thread: the predictor draws records between batches, so parsing would leave the devices idle."""
    chunks = in_chunks(records, lambda record: characters(record.text), _READ_CHARACTERS, _READ_RECORDS)
    return itertools.chain.from_iterable(prefetch(chunks, _READS_AHEAD))


def _embedded(model: Model, records: Iterable[Record], data: DataConfig) -> Iterator[tuple[Place, str, np.ndarray]]:
    """Yield each text's place, id and vector. All shards are one stream, so the devices never run dry between them."""
    labels: deque[tuple[Place, str]] = deque()

    def set_label_aside(record: Record) -> Record:
        labels.append(record.label)
        return Record(record.text, None, record.origin)

    with progress_bar(unit=" texts", unit_scale=True, disable=not hosts.is_leader()) as bar:
        for block in model.embedder(data).blocks(map(set_label_aside, records)):
            for vector in finite(block):
                place, text_id = labels.popleft()
                yield place, text_id, vector
            bar.update(len(block))


def _write(folder: ShardFolder, rows: Iterable[tuple[Place, str, np.ndarray]]) -> None:
    """Quantize and write each shard while the next is computed."""
    with ThreadPoolExecutor(1, "bertjax-write") as writer:
        writing: Future[None] = writer.submit(lambda: None)
        for place, shard in itertools.groupby(rows, lambda row: row[0]):
            _, ids, vectors = zip(*shard, strict=True)
            writing.result()
            writing = writer.submit(folder.write, place, ids, vectors)
        writing.result()


def _settings(model: Model, data: DataConfig) -> dict[str, Any]:
    """Return what a vector depends on, besides its text."""
    featurizer = model.featurizer(data)
    dtype = compute_dtype(model.compute, model.config, jax.local_devices()[0])
    # Defaults are left out, so that a field which a later version adds does not stop a run from resuming.
    config = {key: value for key, value in vars(model.config).items() if value != getattr(ModelConfig, key, None)}
    weights = {name: digest(np.asarray(leaf, np.float32)) for name, leaf in flatten(model.params).items()}
    return {
        "model": fingerprint([config, weights]),
        "tokenizer": fingerprint([vocabulary.identify(featurizer.tokenizer), featurizer.tokenizer.truncation_side]),
        "pooling": fingerprint(replace(model.pooling, prompts=(), prompt="", similarity="cosine").stored()),
        "prompt": prompts.text_of(model.pooling),
        "dimensions": model.embedding_size,
        "compute.dtype": dtype,
        "data.max_length": featurizer.max_length,
        **{f"data.{key}": getattr(data, key) for key in ("text", "text_pair", "encoding")},
    }


def _identify_input(files: Sequence[InputFile], share: Share) -> str:
    """Digest the files' content, as hosts may have copies of their own. A bucket's object goes by its generation."""

    def stamp(file: InputFile) -> str:
        if storage.is_remote(file.name):
            return file.stamp
        with file_errors("read", file.name), next(find_sources([file.name])).path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    stamps = _from_all_hosts("reading the input", {file: stamp(files[file]) for file in share.inputs}, files)
    return fingerprint([[Path(file.name).name for file in files], stamps])


def _from_all_hosts(topic: str, values: dict[int, Any], files: Sequence[InputFile]) -> list[Any]:
    """Gather a value for each file, from the hosts that read it."""
    merged: dict[int, Any] = {}
    for file, value in itertools.chain(*hosts.exchange(topic, list(values.items()), _LAST_WAIT)):
        if merged.setdefault(file, value) != value:
            raise BertjaxError(f"the hosts' copies of {files[file].name} differ; give every host the same")
    return [merged[file] for file in range(len(files))]
