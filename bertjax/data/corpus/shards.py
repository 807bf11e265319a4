"""A prepared corpus: a folder of shards, their tokenizer, and a manifest. docs/formats.md specifies it."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import check_version, file_errors, read_json, write_file
from bertjax.base.notices import notice
from bertjax.core.data_config import Listed
from bertjax.core.tokenizer import Tokenizer
from bertjax.data import vocabulary
from bertjax.data.corpus.cells import Counts, cell_type, ran_lines_together
from bertjax.data.ragged import digest, offsets_of

VERSION = 2
MANIFEST, PLAN = "corpus.json", "progress/plan.json"
_PAGE = 512
_HEADER_BYTES = 8  # a checksum, and the count of gap cells before the page


@dataclass(frozen=True)
class ShardFile:
    """Pages of cells, each of which can be read and checked by itself."""

    path: Path
    dtype: np.dtype
    counts: Counts
    fingerprint: str
    size: int
    readers: int
    """How many reads it takes at once to hide the storage's latency"""

    def read(self, start: int, stop: int) -> tuple[np.ndarray, int]:
        """These cells, and how many gap cells the shard has before them."""
        pages, size = range(start // _PAGE, -(-stop // _PAGE)), _HEADER_BYTES + _PAGE * self.dtype.itemsize
        with file_errors("read", self.path):
            content = storage.read_range(self.path, pages.start * size, pages.stop * size)
        parts = []
        for at, number in enumerate(pages):
            page = content[at * size : (at + 1) * size]
            if page[:4] != _checksum(page[4:], self.fingerprint, number):
                raise BertjaxError(f"{self.path} is damaged; delete it and run the same `bertjax prepare` again")
            parts.append(page[_HEADER_BYTES:])
        cells, skipped = np.frombuffer(b"".join(parts), self.dtype), start % _PAGE
        gaps = int.from_bytes(content[4:_HEADER_BYTES], "little") + skipped - int(np.count_nonzero(cells[:skipped]))
        return cells[skipped : skipped + stop - start], gaps


def write_shard(path: Path, cells: np.ndarray) -> dict[str, Any]:
    """Gives the shard's entry for the manifest."""
    fingerprint, pages = digest(cells), np.pad(cells, (0, -len(cells) % _PAGE)).reshape(-1, _PAGE)
    content = bytearray()
    for number, gaps in enumerate(offsets_of((pages == 0).sum(1))[:-1].tolist()):
        page = gaps.to_bytes(4, "little") + pages[number].tobytes()
        content += _checksum(page, fingerprint, number) + page
    write_file(path, bytes(content))
    return {"file": path.name, "bytes": len(content), "fingerprint": fingerprint, **Counts.of(cells)._asdict()}


def counts_in(entry: dict[str, Any]) -> Counts:
    return Counts(*(int(entry[name]) for name in Counts._fields))


def find_prepared(name: str | Listed) -> Path | None:
    """The folder, if this entry of `data.train` is a prepared corpus."""
    if not isinstance(name, str):
        return None
    folder = storage.as_path(name)
    with file_errors("read", folder):
        if (folder / MANIFEST).exists():
            return folder
        if (folder / PLAN).exists():
            raise BertjaxError(f"{name} is not fully prepared; run the same `bertjax prepare` again, with every --part")
    return None


def open_shards(folder: Path, tokenizer: Tokenizer) -> list[ShardFile]:
    manifest = read_json(folder / MANIFEST)
    check_version(folder / MANIFEST, manifest.get("version"), VERSION)
    own = vocabulary.read(folder)
    if vocabulary.identify(own) != vocabulary.identify(tokenizer):
        raise BertjaxError(
            f"{folder} was prepared with another vocabulary or casing than the model's; "
            "prepare it again with this model as --tokenizer"
        )
    dtype, readers = cell_type(own), 64 if storage.is_remote(folder) else 1
    try:
        shards = [
            ShardFile(folder / Path(one["file"]).name, dtype, counts_in(one), one["fingerprint"], one["bytes"], readers)
            for one in manifest["shards"]
        ]
    except (KeyError, TypeError, ValueError):
        raise BertjaxError(f"{folder / MANIFEST} is damaged; run the same `bertjax prepare` again") from None
    with file_errors("read", folder):
        sizes = storage.sizes_in(folder)
    for shard in shards:
        if sizes.get(shard.path.name) != shard.size:
            raise BertjaxError(f"{shard.path} is missing or cut short; run the same `bertjax prepare` again")
    counts = Counts.total(shard.counts for shard in shards)
    if manifest["version"] == 1 and counts.lines > counts.documents and ran_lines_together(tokenizer):
        notice(
            f"{folder} was prepared by an earlier release, which put nothing between a document's lines; "
            "unless they began with a space, prepare the text again in another folder"
        )
    return shards


def _checksum(page: bytes, fingerprint: str, number: int) -> bytes:
    """It also tells a sound page that is in the wrong place."""
    return zlib.crc32(page, zlib.crc32(f"{fingerprint} {number}".encode())).to_bytes(4, "little")
