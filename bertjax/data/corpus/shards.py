"""A prepared corpus: a folder of shards, their tokenizer, and a manifest. docs/formats.md specifies it."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.files import file_errors, write_file
from bertjax.base.notices import notice
from bertjax.base.shard_store import Document, ShardFormat, ShardStore
from bertjax.core.data_config import Listed
from bertjax.core.tokenizer import Tokenizer
from bertjax.data import vocabulary
from bertjax.data.corpus.cells import Counts, cell_type, ran_lines_together
from bertjax.data.ragged import digest, offsets_of

VERSION = 2
MANIFEST = "corpus.json"
PLAN = "progress/plan.json"
_AGAIN = "run the same `bertjax prepare` again"
_PAGE_CELLS = 512
_CHECKSUM_BYTES = 4
_HEADER_BYTES = 8  # the checksum, and the count of gap cells before the page
_OPTIONAL_SETTINGS = "data.encoding", "corpus.line_breaks", "tokenizer.add_tokens"


def upgrade(document: Document, folder: Path) -> Document:
    """Bring a plan or a manifest up to date. In version 1, some tokenizers got nothing between a document's lines."""
    if document["version"] == 1:
        return document | {"may_lack_line_breaks": True}
    return document


def lacks_line_breaks(document: Document, tokenizer: Tokenizer) -> bool:
    """Say whether the corpus that has this plan or manifest runs its lines together."""
    return document.get("may_lack_line_breaks", False) and ran_lines_together(tokenizer)


def _settings_in(plan: Document) -> Document:
    """A plan leaves some settings out at their defaults, and those must match too."""
    return dict.fromkeys(_OPTIONAL_SETTINGS) | plan


FORMAT = ShardFormat(VERSION, MANIFEST, PLAN, _settings_in, upgrade=upgrade)


@dataclass(frozen=True)
class ShardFile:
    """Pages of cells, each of which can be read and checked by itself."""

    path: Path
    dtype: np.dtype
    counts: Counts
    fingerprint: str
    size: int
    readers: int
    """It takes this many reads at once to hide the storage's latency."""

    def read(self, start: int, stop: int) -> tuple[np.ndarray, int]:
        """Return these cells, and how many gap cells the shard has before them."""
        pages = range(start // _PAGE_CELLS, -(-stop // _PAGE_CELLS))
        page_bytes = _HEADER_BYTES + _PAGE_CELLS * self.dtype.itemsize
        with file_errors("read", self.path):
            content = storage.read_range(self.path, pages.start * page_bytes, pages.stop * page_bytes)

        bodies = []
        for index, number in enumerate(pages):
            page = content[index * page_bytes : (index + 1) * page_bytes]
            if page[:_CHECKSUM_BYTES] != _checksum(page[_CHECKSUM_BYTES:], self.fingerprint, number):
                raise BertjaxError(f"{self.path} is damaged; delete it and {_AGAIN}")
            bodies.append(page[_HEADER_BYTES:])
        cells = np.frombuffer(b"".join(bodies), self.dtype)

        skipped = start % _PAGE_CELLS
        gaps_before_page = int.from_bytes(content[_CHECKSUM_BYTES:_HEADER_BYTES], "little")
        gaps_skipped = skipped - int(np.count_nonzero(cells[:skipped]))
        return cells[skipped : skipped + stop - start], gaps_before_page + gaps_skipped


def write_shard(path: Path, cells: np.ndarray) -> dict[str, Any]:
    """Write the cells in pages, and return the shard's entry for the manifest."""
    fingerprint = digest(cells)
    pages = np.pad(cells, (0, -len(cells) % _PAGE_CELLS)).reshape(-1, _PAGE_CELLS)
    gaps_before = offsets_of((pages == 0).sum(1))[:-1]
    content = bytearray()
    for number, gaps in enumerate(gaps_before.tolist()):
        page = gaps.to_bytes(_HEADER_BYTES - _CHECKSUM_BYTES, "little") + pages[number].tobytes()
        content += _checksum(page, fingerprint, number) + page
    write_file(path, bytes(content))
    return {"file": path.name, "bytes": len(content), "fingerprint": fingerprint, **Counts.of(cells)._asdict()}


def counts_in(entry: dict[str, Any]) -> Counts:
    """Read the counts from a shard's entry in the manifest."""
    return Counts(*(int(entry[name]) for name in Counts._fields))


def find_prepared(name: str | Listed) -> Path | None:
    """Return the folder, if this entry of `data.train` is a prepared corpus."""
    if not isinstance(name, str):
        return None
    store = ShardStore(storage.as_path(name), FORMAT)
    if store.has(MANIFEST):
        return store.path
    if store.has(PLAN):
        raise BertjaxError(f"{name} is not fully prepared; {_AGAIN}, with every --part")
    return None


def open_shards(folder: Path, tokenizer: Tokenizer) -> list[ShardFile]:
    """Return a corpus's shards, having checked that all are there and that they suit the model's tokenizer."""
    store = ShardStore(folder, FORMAT)
    manifest = store.read_manifest()
    stored_tokenizer = vocabulary.read(folder)
    if vocabulary.identify(stored_tokenizer) != vocabulary.identify(tokenizer):
        raise BertjaxError(
            f"{folder} was prepared with another vocabulary or casing than the model's; "
            "prepare it again with this model as --tokenizer"
        )

    dtype = cell_type(stored_tokenizer)
    readers = storage.concurrent_reads(folder)
    shards = []
    try:
        for entry in manifest["shards"]:
            path = folder / Path(entry["file"]).name
            shards.append(ShardFile(path, dtype, counts_in(entry), entry["fingerprint"], entry["bytes"], readers))
    except (KeyError, TypeError, ValueError):
        raise BertjaxError(f"{folder / MANIFEST} is damaged; {_AGAIN}") from None

    sizes = store.sizes()
    for shard in shards:
        if sizes.get(shard.path.name) != shard.size:
            raise BertjaxError(f"{shard.path} is missing or cut short; {_AGAIN}")
    counts = Counts.total(shard.counts for shard in shards)
    if counts.lines > counts.documents and lacks_line_breaks(manifest, tokenizer):
        notice(
            f"{folder} was prepared by an earlier release, which put nothing between a document's lines; "
            "unless they began with a space, prepare the text again in another folder"
        )
    return shards


def _checksum(page: bytes, fingerprint: str, number: int) -> bytes:
    """The shard's fingerprint and the page's number go in, so that a sound page in the wrong place fails too."""
    seed = zlib.crc32(f"{fingerprint} {number}".encode())
    return zlib.crc32(page, seed).to_bytes(_CHECKSUM_BYTES, "little")
