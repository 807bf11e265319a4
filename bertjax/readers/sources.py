"""Find the files that a name stands for, and read their lines."""

import functools
import glob
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from bertjax.base.errors import BertjaxError, reported_as, suggest
from bertjax.base.files import check_not_pointer, file_errors
from bertjax.base.storage import bucket_client
from bertjax.core.data_config import Inputs, Listed
from bertjax.readers.decoding import RECORD_LIMIT, decode, too_long

_SAMPLES = Path(__file__).parents[1] / "samples"


@dataclass(frozen=True)
class Source:
    """A source is one file, pipe or Python list, which can be read from its start more than once."""

    name: str
    """Messages call the source by this name."""
    path: Path
    listed: Listed | None = None
    """Examples from Python stand in for the file's content."""
    pipe: IO[bytes] | None = None
    """If there is a pipe, `path` holds only what has been read from it so far."""
    encoding: str | None = None

    @property
    def suffix(self) -> str:
        """This is the name's ending in lower case, without that of any compression."""
        return Path(re.sub(r"\.(gz|zst|zstd|bz2|xz)$", "", self.name.lower())).suffix

    @functools.cached_property
    def magic(self) -> bytes:
        """These are the first bytes, which identify a binary format."""
        with self._open() as raw:
            return raw.read(32)

    @functools.cached_property
    def head(self) -> str:
        """This is the start of the text, from which its layout is told."""
        with closing(self.blocks()) as blocks:
            return next(blocks, "")

    def whole_file(self) -> Path:
        """Return a file that holds the whole source, for formats that are read from the end."""
        if self.pipe is not None:
            with file_errors("read", self.name), self.path.open("ab") as copy:
                shutil.copyfileobj(self.pipe, copy)
        return self.path

    def blocks(self, keep_ends: bool = False) -> Generator[str, None, None]:
        """Yield the decoded text in blocks."""
        with self._open() as raw:
            check_not_pointer(Path(self.name), raw.peek())
            yield from filter(None, decode(raw, self.name, self.encoding, keep_ends))

    def lines(self, keep_ends: bool = False) -> Iterator[str]:
        """Yield the decoded lines. Each ends in "\\n" whatever the file uses, unless `keep_ends`."""
        number = 1
        unfinished = ""
        for block in self.blocks(keep_ends):
            if 2 * block.count("\r\r\n") > block.count("\n"):  # as Python's csv may write on Windows
                block = block.replace("\r\r\n", "\r\n")
            lines = io.StringIO(block, newline="").readlines()
            lines[0] = unfinished + lines[0]
            if len(lines[0].rstrip("\r\n")) > RECORD_LIMIT:
                raise too_long(f"{self.name}:{number}")
            unfinished = "" if block.endswith(("\r", "\n")) else lines.pop()
            number += len(lines)
            yield from lines
        if unfinished:
            yield unfinished + "\n"

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with file_errors("read", self.name):
            raw = io.FileIO(self.path) if self.pipe is None else _Replay(self.path, self.pipe)
            with io.BufferedReader(raw, 1 << 16) as buffered:
                yield buffered


class _Replay(io.FileIO):
    """Read what a pipe has given so far and then go on with the pipe, so that its start can be read again."""

    def __init__(self, path: Path, pipe: IO[bytes]) -> None:
        super().__init__(path)
        self._path = path
        self._pipe = pipe

    def readinto(self, buffer: Any) -> int | None:
        if self.tell() == self._path.stat().st_size:
            with self._path.open("ab") as copy:
                copy.write(self._pipe.read(1 << 18))
        return super().readinto(buffer)


def find_sources(names: Inputs, encoding: str | None = None) -> Iterator[Source]:
    """Yield the sources that paths, globs, URLs, `sample:NAME`, `-` (standard input) and Python lists stand for.

    A pipe or a file in a bucket is copied to a path that lasts until the next source is asked for.
    """
    for given in names:
        for source in _find(given, str(given)):
            yield replace(source, encoding=encoding)


def _find(given: str | Listed, name: str) -> Iterable[Source]:
    if isinstance(given, Listed) and given.is_read:
        raise BertjaxError(f"the task reads {name} itself, so it cannot be split or prepared; call its examples method")
    if isinstance(given, Listed):
        return [Source(name, Path(os.devnull), given)]
    if name.startswith("sample:"):
        samples = {f"sample:{file.name}": file for file in sorted(_SAMPLES.iterdir()) if file.suffix != ".md"}
        if name not in samples:
            raise BertjaxError(f"{name} does not exist; {suggest(name, samples)}")
        return [Source(name, samples[name])]
    if name.startswith("hf://"):
        return _on_hub(name)
    if name.startswith("gs://"):
        return _in_bucket(name)
    if name == "-":
        return _piped("standard input", sys.stdin.buffer)
    return _local(name)


def _local(name: str) -> Iterator[Source]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    with file_errors("read", name):
        if path.is_fifo():
            yield from _piped(name, path.open("rb"))
        elif (path / "seq.in").is_file():
            yield Source(str(Path(name, "seq.in")), path / "seq.in")
        elif (path / "examples.json").is_file():
            raise BertjaxError(f"{name} holds prepared examples, which only a fine-tuning run's data.train takes")
        elif path.is_dir():
            raise BertjaxError(f"{name} is a folder; name its files, as in '{_pattern_for(name, path)}'")
        elif path.exists():
            yield Source(name, path)
        else:
            yield from _globbed(name, path)


def _globbed(name: str, pattern: Path) -> list[Source]:
    matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    sources = [Source(match, Path(match)) for match in matches if not Path(match).is_dir()]
    if sources:
        return sources
    if "://" in name:
        raise BertjaxError(f"{name} does not exist; download it first, as only hf:// and gs:// are fetched")
    raise BertjaxError(f"{name} does not exist")


def _pattern_for(name: str, folder: Path) -> Path:
    """Suggest a glob for a folder's data: the ending that has the most bytes in its top two levels."""
    sizes = Counter[str]()
    for depth in "*", "*/*":
        for file in itertools.islice(folder.glob(depth), 1000):
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts):
                sizes[f"{depth}{file.suffix}"] += file.stat().st_size
    return Path(glob.escape(name), max(sizes, key=sizes.__getitem__, default="*"))


def _piped(name: str, pipe: IO[bytes]) -> Iterator[Source]:
    with pipe, tempfile.NamedTemporaryFile() as copy:
        yield Source(name, Path(copy.name), pipe=pipe)


def _on_hub(url: str) -> Iterator[Source]:
    """Yield each file that matches, downloaded to the Hub's cache when its turn comes."""
    import huggingface_hub  # slow to import, and local files never need it

    with reported_as(f"cannot read {url}"):
        hub = huggingface_hub.HfFileSystem()
        for match in _matches(hub, url, "hf://datasets/OWNER/NAME/data/train-*.parquet"):
            file: Any = hub.resolve_path(match)
            path = huggingface_hub.hf_hub_download(
                file.repo_id, file.path_in_repo, repo_type=file.repo_type, revision=file.revision
            )
            yield Source(f"hf://{match}", Path(path))


def _in_bucket(url: str) -> Iterator[Source]:
    """Yield each file that matches, as a local copy that lasts until the next is asked for."""
    with reported_as(f"cannot read {url}"):
        bucket = bucket_client(f"reading {url}")
        for match in _matches(bucket, url, "gs://BUCKET/data/*.jsonl"):
            with tempfile.TemporaryDirectory() as scratch:
                copy = Path(scratch, "input")
                bucket.get_file(match, str(copy))
                yield Source(f"gs://{match.lstrip('/')}", copy)


def _matches(filesystem: Any, url: str, example: str) -> list[str]:
    """List the files that a URL matches. As on a disk, a file of that very name wins over the pattern's matches."""
    pattern = url.partition("://")[2]
    if re.search(r"[*?\[]", pattern) and filesystem.isfile(pattern):
        return [pattern]
    matches = filesystem.glob(pattern, detail=True)
    files = sorted(name for name, details in matches.items() if details["type"] == "file")
    if not files:
        raise BertjaxError(f"no file that you may read matches {url}; name files, as in '{example}'")
    return files
