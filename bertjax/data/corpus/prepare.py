"""What `bertjax prepare` does: tokenize a corpus into shards, in flat memory, on any number of machines and attempts.

Neighbouring files form groups, and each group's text is cut into shards by its characters. Both follow from the input
alone, so machines need no coordination, and the result is the same however the work was split or interrupted.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors
from bertjax.base.notices import progress_bar, status, tqdm
from bertjax.base.prefetch import prefetch
from bertjax.base.shard_store import Document, Part, ShardStore, Share, receipt_file
from bertjax.core.data_config import Listed
from bertjax.core.model_config import PRESETS
from bertjax.core.run_config import RunConfig
from bertjax.core.tokenizer import Tokenizer
from bertjax.data import ragged, vocabulary
from bertjax.data.corpus import shards
from bertjax.data.corpus.cells import Counts, Line, in_chunks, read_lines, tokenize
from bertjax.data.example_shards import find_examples
from bertjax.formats.added_tokens import extended
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.importing import Overrides
from bertjax.readers.sources import find_sources

_GROUP_BYTES = 2**26
_CHUNKS_A_SHARD = 64
_RECEIPT_READERS = 32  # a bucket may hold thousands of receipts

LineReader = Callable[[Sequence[str]], Iterator[Line]]


class InputFile(NamedTuple):
    """A file to read, as its folder or bucket lists it."""

    name: str
    size: int
    stamp: str
    """The stamp changes when the file is written."""


def prepare(
    names: Sequence[str], destination: str, model: str, config: RunConfig, part: Part = Part()
) -> Counts | None:
    """Write this part's shards, and return the corpus's size, or None while other parts are missing.

    A preset as `model` gets a new vocabulary.
    """
    store = ShardStore(storage.as_path(destination), shards.FORMAT)
    files = list(list_files(names))
    read = functools.partial(
        read_lines,
        data=config.data,
        document_start=config.pretrain.document_start,
        line_breaks=config.corpus.line_breaks,
    )
    tokenizer = None if model in PRESETS else _read_tokenizer(model, config)
    vocab_size = config.architecture.vocab_size or PRESETS.get(model, PRESETS["base"]).vocab_size
    new_vocabulary = vocabulary.NewVocabulary.of(model, vocab_size, config.tokenizer)

    with store.hold(part) as check_lock:
        plan = store.claim(_plan(files, tokenizer, new_vocabulary, config))
        if tokenizer and shards.lacks_line_breaks(plan, tokenizer):
            raise BertjaxError(
                f"{store.path} was prepared by an earlier release, which ran this vocabulary's lines together; "
                "choose another folder"
            )
        if not vocabulary.is_in(store.path):
            if not tokenizer:
                tokenizer = _with_added_tokens(_train_vocabulary(new_vocabulary, read, names), config)
            vocabulary.write(store.path, tokenizer)
        preparation = Preparation(store, files)
        preparation.write_shards(read, vocabulary.read(store.path), part)
        check_lock()
        return preparation.finish()


def corpus_with_vocabulary(config: RunConfig) -> Path | None:
    """Return the prepared corpus whose tokenizer the run takes, as a preset has none of its own."""
    if config.model not in PRESETS or config.tokenizer.source is not None:
        return None
    for name in config.data.train:
        folder = _prepared_folder(name)
        if folder:
            return folder
    return None


def is_prepared(name: str | Listed) -> bool:
    """Say whether this entry of `data.train` is a prepared corpus or prepared examples."""
    return _prepared_folder(name) is not None


def list_files(names: Sequence[str]) -> Iterator[InputFile]:
    """List the files that `find_sources` would give, without downloading a bucket's."""
    for name in names:
        with file_errors("read", name):
            if storage.is_remote(name):
                objects = storage.objects_matching(name)
                if not objects:
                    raise BertjaxError(f"{name} does not exist, or is a folder; name files, as in gs://BUCKET/*.txt")
                for url, (size, generation) in objects.items():
                    yield InputFile(url, size, generation)
            elif name == "-" or Path(name).is_fifo():
                raise BertjaxError("a corpus cannot be a pipe, as it may be read more than once; save it to a file")
            else:
                for source in find_sources([name]):
                    stat = source.path.stat()
                    yield InputFile(source.name, stat.st_size, str(stat.st_mtime_ns))


def _prepared_folder(name: str | Listed) -> Path | None:
    return shards.find_prepared(name) or find_examples(name)


def _read_tokenizer(model: str, config: RunConfig) -> Tokenizer:
    """No weights are downloaded for it. A local model is read whole, since its config may say whether it is cased."""
    if Path(model).exists():
        with contextlib.suppress(BertjaxError):  # it may be a bare vocabulary
            checkpoint = read_checkpoint(model, tokenizer=config.tokenizer)
            if checkpoint.tokenizer:
                return checkpoint.tokenizer
    tokenizer = Overrides(tokenizer=dataclasses.replace(config.tokenizer, source=model)).find_tokenizer(None)
    assert tokenizer is not None
    return _with_added_tokens(tokenizer, config)


def _train_vocabulary(new_vocabulary: vocabulary.NewVocabulary, read: LineReader, names: Sequence[str]) -> Tokenizer:
    passes = "once" if new_vocabulary.is_bpe else "twice"
    status(f"training a {new_vocabulary} vocabulary, which reads the text {passes}")
    return new_vocabulary.train(lambda: (line.text for line in read(names)))


def _with_added_tokens(tokenizer: Tokenizer, config: RunConfig) -> Tokenizer:
    if not config.tokenizer.add_tokens:
        return tokenizer
    return extended(tokenizer, config.tokenizer.add_tokens)[0]


def _plan(
    files: Sequence[InputFile], tokenizer: Tokenizer | None, new_vocabulary: vocabulary.NewVocabulary, config: RunConfig
) -> Document:
    """Return what the shards depend on. Without a `tokenizer`, the new vocabulary's settings stand for it."""
    plan: Document = {"input files": _digest([(Path(file.name).name, file.size) for file in files])}
    if tokenizer:
        plan["tokenizer"] = vocabulary.identify(tokenizer)
    elif new_vocabulary.is_bpe:
        plan["tokenizer"] = list(new_vocabulary)
    else:
        plan["tokenizer"] = list(new_vocabulary[:3])  # the other fields are BPE's
    plan["columns"] = [config.data.text, config.data.text_pair]
    plan["pretrain.document_start"] = config.pretrain.document_start
    if config.data.encoding:
        plan["data.encoding"] = config.data.encoding
    if not config.corpus.line_breaks:
        plan["corpus.line_breaks"] = False
    if config.tokenizer.add_tokens and not tokenizer:
        plan["tokenizer.add_tokens"] = list(config.tokenizer.add_tokens)
    return plan


class Preparation:
    """The shards of one corpus. Each finished one has a receipt, and whoever finds them all writes the manifest."""

    def __init__(self, store: ShardStore, files: Sequence[InputFile]) -> None:
        self._store = store
        self._groups = _group(files)
        self._sizes: dict[str, int] = {}

    def write_shards(self, read: LineReader, tokenizer: Tokenizer, part: Part) -> None:
        """Write the shards of this part's share that are missing or out of date."""
        share = Share.evenly(part, len(self._groups))
        self._sizes = self._store.sizes()
        total_bytes = sum(file.size for group in share.inputs for file in self._groups[group])
        with progress_bar(total=total_bytes, unit="B", unit_scale=True) as bar:
            for group in share.inputs:
                files = self._groups[group]
                group_bytes = sum(file.size for file in files)
                stamp = _digest([file.stamp for file in files])
                if self._group_receipts(group, stamp):
                    bar.update(group_bytes)
                    continue
                expected_end = bar.n + group_bytes
                chunks = _counted(in_chunks(read([file.name for file in files])), bar)
                self._write_group(group, stamp, prefetch(chunks), tokenizer, share)
                # Compressed files hold more text than their size says, and tables less.
                bar.total += bar.n - expected_end

    def finish(self) -> Counts | None:
        """Write the manifest and return the corpus's size, unless other machines still have shards to write."""
        self._sizes = self._store.sizes()
        with ThreadPoolExecutor(_RECEIPT_READERS) as readers:
            groups = list(readers.map(self._group_receipts, range(len(self._groups))))
        if not all(groups):
            return None
        entries = [receipt["shard"] for receipts in groups for receipt in receipts]
        counts = Counts.total(map(shards.counts_in, entries))
        if not counts.tokens:
            raise BertjaxError(f"there is no text in {self._groups[0][0].name} or any other input")
        self._store.finish({"shards": entries})
        return counts

    def _write_group(
        self, group: int, stamp: str, chunks: Iterator[list[Line]], tokenizer: Tokenizer, share: Share
    ) -> None:
        """A group without any text still gets one shard, whose receipt says that the group is finished."""
        first_chunk = list(itertools.islice(chunks, 1))
        for index in itertools.count():
            name = _shard_name(group, index)
            shard_chunks = itertools.chain(first_chunk, itertools.islice(chunks, _CHUNKS_A_SHARD - 1))
            entry = None
            if share.takes(group, index) and not self._receipt(name, stamp):
                entry = shards.write_shard(self._store.path / f"{name}.tokens", tokenize(shard_chunks, tokenizer))
            for _ in shard_chunks:  # read past a shard that is finished, or another machine's
                pass

            first_chunk = list(itertools.islice(chunks, 1))
            is_last = not first_chunk
            if entry:
                self._store.commit(name, {"shard": entry, "stamp": stamp, "last": is_last})
            if is_last:
                return

    def _receipt(self, name: str, stamp: str | None) -> Document | None:
        """Return a shard's receipt if the shard is whole and, given a `stamp`, is of the files as they are now."""
        if receipt_file(name) not in self._sizes:
            return None
        receipt = self._store.read_receipt(name)
        is_whole = self._sizes.get(f"{name}.tokens") == receipt["shard"]["bytes"]
        if is_whole and stamp in (None, receipt["stamp"]):
            return receipt
        return None

    def _group_receipts(self, group: int, stamp: str | None = None) -> list[Document]:
        """Return all of a group's receipts, or none if any is missing."""
        receipts: list[Document] = []
        while receipt := self._receipt(_shard_name(group, len(receipts)), stamp):
            receipts.append(receipt)
            if receipt["last"]:
                return receipts
        return []


def _group(files: Sequence[InputFile]) -> list[list[InputFile]]:
    return list(ragged.in_chunks(files, lambda file: file.size, _GROUP_BYTES))


def _counted(chunks: Iterator[list[Line]], bar: tqdm) -> Iterator[list[Line]]:
    """Pass the chunks on, and move the bar by their characters."""
    for chunk in chunks:
        characters = sum(len(line.text) + 1 for line in chunk)
        bar.total = max(bar.total, bar.n + characters)
        bar.update(characters)
        yield chunk


def _shard_name(group: int, index: int) -> str:
    return f"{group:05}-{index:05}"


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
