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
from bertjax.base.files import check_version, file_errors, read_json, write_json
from bertjax.base.notices import progress_bar, status, tqdm
from bertjax.base.prefetch import prefetch
from bertjax.core.data_config import Listed
from bertjax.core.model_config import PRESETS
from bertjax.core.run_config import RunConfig
from bertjax.core.tokenizer import Tokenizer
from bertjax.data import vocabulary
from bertjax.data.corpus import shards
from bertjax.data.corpus.cells import Counts, Line, in_chunks, ran_lines_together, read_lines, tokenize
from bertjax.data.example_shards import find_examples
from bertjax.formats.added_tokens import extended
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.importing import Overrides
from bertjax.readers.sources import find_sources

_GROUP_BYTES = 2**26
_CHUNKS_A_SHARD = 64


class InputFile(NamedTuple):
    name: str
    size: int
    stamp: str
    """Changes when the file is written"""


class Part(NamedTuple):
    """This machine's share of the work."""

    number: int = 0
    parts: int = 1


def prepare(names: Sequence[str], destination: str, model: str, run: RunConfig, part: Part = Part()) -> Counts | None:
    """The corpus's size, or None while other parts are missing. A preset as `model` gets a new vocabulary."""
    folder, files = storage.as_path(destination), list(list_files(names))
    read = functools.partial(
        read_lines, data=run.data, document_start=run.pretrain.document_start, line_breaks=run.corpus.line_breaks
    )
    given = None if model in PRESETS else _read_tokenizer(model, run)
    size = run.architecture.vocab_size or PRESETS.get(model, PRESETS["base"]).vocab_size
    new = vocabulary.NewVocabulary.of(model, size, run.tokenizer)
    settings = {
        "tokenizer": vocabulary.identify(given) if given else list(new if new.is_bpe else new[:3]),
        "columns": [run.data.text, run.data.text_pair],
        "pretrain.document_start": run.pretrain.document_start,
    }
    settings |= {"data.encoding": run.data.encoding} if run.data.encoding else {}
    settings |= {} if run.corpus.line_breaks else {"corpus.line_breaks": False}
    added = run.tokenizer.add_tokens
    settings |= {"tokenizer.add_tokens": list(added)} if added and not given else {}
    if claim(folder, files, settings) == 1 and given and ran_lines_together(given):
        raise BertjaxError(
            f"{folder} was prepared by an earlier release, which ran this vocabulary's lines together; "
            "choose another folder"
        )
    if not vocabulary.is_in(folder):
        if not given:
            status(f"training a {new} vocabulary, which reads the text {'once' if new.is_bpe else 'twice'}")
            given = new.train(lambda: (line.text for line in read(names)))
            given = extended(given, added)[0] if added else given
        vocabulary.write(folder, given)
    preparation = Preparation(folder, files)
    preparation.write_shards(read, vocabulary.read(folder), part)
    return preparation.finish()


def corpus_with_vocabulary(run: RunConfig) -> Path | None:
    """Return the prepared corpus whose tokenizer the run takes, as a preset has none of its own."""
    if run.model not in PRESETS or run.tokenizer.source is not None:
        return None
    return next(filter(None, map(_prepared_folder, run.data.train)), None)


def is_prepared(name: str | Listed) -> bool:
    return _prepared_folder(name) is not None


def _prepared_folder(name: str | Listed) -> Path | None:
    return shards.find_prepared(name) or find_examples(name)


def _read_tokenizer(model: str, run: RunConfig) -> Tokenizer:
    """No weights are downloaded for it. A local model is read whole, since its config may say whether it is cased."""
    with contextlib.suppress(BertjaxError):  # it may be a bare vocabulary
        if Path(model).exists() and (tokenizer := read_checkpoint(model, tokenizer=run.tokenizer).tokenizer):
            return tokenizer
    tokenizer = Overrides(tokenizer=dataclasses.replace(run.tokenizer, source=model)).find_tokenizer(None)
    assert tokenizer is not None
    return extended(tokenizer, run.tokenizer.add_tokens)[0] if run.tokenizer.add_tokens else tokenizer


def list_files(names: Sequence[str]) -> Iterator[InputFile]:
    """As `find_sources`, but nothing is downloaded."""
    for name in names:
        with file_errors("read", name):
            if storage.is_remote(name):
                if not (found := storage.objects_matching(name)):
                    raise BertjaxError(f"{name} does not exist, or is a folder; name files, as in gs://BUCKET/*.txt")
                yield from (InputFile(key, *facts) for key, facts in found.items())
            elif name == "-" or Path(name).is_fifo():
                raise BertjaxError("a corpus cannot be a pipe, as it may be read more than once; save it to a file")
            else:
                for source in find_sources([name]):
                    stat = source.path.stat()
                    yield InputFile(source.name, stat.st_size, str(stat.st_mtime_ns))


def claim(folder: Path, files: Sequence[InputFile], settings: dict[str, Any]) -> int:
    """Start a corpus in an empty folder, or check that the one there is being made from the same things.

    Gives the version that it was started in.
    """
    inputs = _digest([(Path(file.name).name, file.size) for file in files])
    plan = {"input files": inputs, **settings}
    with file_errors("write", folder):
        others = set(storage.names_in(folder)) - {"progress"}  # before the plan, which another part may be writing
        if (folder / shards.PLAN).exists():
            earlier = read_json(folder / shards.PLAN)
            check_version(folder / shards.PLAN, earlier.get("version"), shards.VERSION)
            version = earlier.pop("version")
            if changed := [key for key in plan | earlier if earlier.get(key) != plan.get(key)]:
                raise BertjaxError(f"{folder} was prepared with other {', '.join(changed)}; choose another folder")
            return version
        if others:
            raise BertjaxError(f"{folder} holds other files; choose a new or empty folder")
        write_json(folder / shards.PLAN, {"version": shards.VERSION, **plan})
    return shards.VERSION


class Preparation:
    """Each finished shard has a receipt under `progress/`. The machine that finds them all writes the manifest."""

    def __init__(self, folder: Path, files: Sequence[InputFile]) -> None:
        self._folder, self._groups = folder, _group(files)
        self._present: dict[str, int] = {}

    def write_shards(self, read: Callable[[list[str]], Iterator[Line]], tokenizer: Tokenizer, part: Part) -> None:
        """Machines take turns at groups. With too few to go round, each reads them all and takes turns at shards."""
        by_group = len(self._groups) >= part.parts
        own = range(part.number, len(self._groups), part.parts) if by_group else range(len(self._groups))
        self._look()
        size = sum(file.size for group in own for file in self._groups[group])
        with progress_bar(total=size, unit="B", unit_scale=True) as bar:
            for group in own:
                files = self._groups[group]
                end, stamp = bar.n + sum(file.size for file in files), _digest([file.stamp for file in files])
                if not self._finished(group, stamp):
                    chunks = _counted(in_chunks(read([file.name for file in files])), bar)
                    turn = Part() if by_group else part._replace(number=(part.number - group) % part.parts)
                    self._write_group(group, stamp, prefetch(chunks), tokenizer, turn)
                    # Compressed files hold more text than their size says, and tables less.
                    bar.total += bar.n - end
                else:
                    bar.update(end - bar.n)

    def finish(self) -> Counts | None:
        """Write the manifest and give the corpus's size, unless other machines still have shards to write."""
        self._look()
        with ThreadPoolExecutor(32) as readers:  # a bucket may hold thousands of receipts
            groups = list(readers.map(self._finished, range(len(self._groups))))
        if not all(groups):
            return None
        entries = [receipt["shard"] for receipts in groups for receipt in receipts]
        if not (counts := Counts.total(map(shards.counts_in, entries))).tokens:
            raise BertjaxError(f"there is no text in {self._groups[0][0].name} or any other input")
        write_json(self._folder / shards.MANIFEST, {"version": shards.VERSION, "shards": entries})
        return counts

    def _write_group(
        self, group: int, stamp: str, chunks: Iterator[list[Line]], tokenizer: Tokenizer, turn: Part
    ) -> None:
        first = next(chunks, [])
        for index in itertools.count():
            own = itertools.chain([first] if first else [], itertools.islice(chunks, _CHUNKS_A_SHARD - 1))
            name, entry = _name(group, index), None
            if index % turn.parts == turn.number and not self._receipt(name, stamp):
                entry = shards.write_shard(self._folder / f"{name}.tokens", tokenize(own, tokenizer))
            for _ in own:
                pass
            first = next(chunks, [])
            if entry:
                write_json(self._folder / f"progress/{name}.json", {"shard": entry, "stamp": stamp, "last": not first})
            if not first:
                return

    def _look(self) -> None:
        with file_errors("read", self._folder):
            self._present = storage.sizes_in(self._folder)

    def _receipt(self, name: str, stamp: str | None) -> dict[str, Any] | None:
        """None unless the shard is there and, if a `stamp` is given, was made from the files as they are now."""
        if f"progress/{name}.json" not in self._present:
            return None
        receipt = read_json(self._folder / f"progress/{name}.json")
        is_whole = self._present.get(f"{name}.tokens") == receipt["shard"]["bytes"]
        return receipt if is_whole and stamp in (None, receipt["stamp"]) else None

    def _finished(self, group: int, stamp: str | None = None) -> list[dict[str, Any]]:
        """The group's receipts, or nothing if one is missing."""
        receipts: list[dict[str, Any]] = []
        while receipt := self._receipt(_name(group, len(receipts)), stamp):
            receipts.append(receipt)
            if receipt["last"]:
                return receipts
        return []


def _group(files: Sequence[InputFile]) -> list[list[InputFile]]:
    groups: list[list[InputFile]] = []
    size = _GROUP_BYTES
    for file in files:
        if size >= _GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return groups


def _counted(chunks: Iterator[list[Line]], bar: tqdm) -> Iterator[list[Line]]:
    for chunk in chunks:
        characters = sum(len(line.text) + 1 for line in chunk)
        bar.total = max(bar.total, bar.n + characters)
        bar.update(characters)
        yield chunk


def _name(group: int, index: int) -> str:
    return f"{group:05}-{index:05}"


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
