import bz2
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from types import SimpleNamespace

import cramjam
import huggingface_hub
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from bertjax import BertjaxError, DataConfig
from bertjax.readers.decoding import RECORD_LIMIT
from bertjax.readers.records import read_records, read_scored
from bertjax.readers.span_records import read_questions

TABLE = b"text,label\na,x\nb,y\n"
EXAMPLES = [("a", "x"), ("b", "y")]


def examples(name, labelled=True):
    return [record[:2] for record in read_records([str(name)], DataConfig(), labelled=labelled)]


def pipe_in(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=content))


@pytest.fixture
def store():
    """A filesystem in memory with two tables, which stands in for the Hub's and for a bucket's."""
    store = MemoryFileSystem(skip_instance_cache=True)
    store.store, store.pseudo_dirs = {}, [""]
    store.pipe({"datasets/me/set/2.csv": b"text,label\nc,z\n", "datasets/me/set/1.csv": TABLE})
    return store


@pytest.mark.parametrize(
    ("ending", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", cramjam.zstd.compress)],
)
def test_compressed_files_in_several_parts(read, ending, compress):
    packed = bytes(compress(TABLE[:13])) + bytes(compress(TABLE[13:]))
    assert read(f"a.csv.{ending}", packed) == EXAMPLES
    with pytest.raises(BertjaxError, match="cut short"):
        read(f"a.csv.{ending}", packed[:-3])


def test_parquet(read, tmp_path, monkeypatch):
    import pyarrow.parquet

    path = tmp_path / "a.parquet"
    table = pyarrow.table({"Text": ["a", "NA"] * 300, "label": [0, 1] * 300})
    pyarrow.parquet.write_table(table, path, row_group_size=250)
    assert read(path.name, None) == [("a", "0"), ("NA", "1")] * 300
    pipe_in(monkeypatch, path.open("rb"))
    assert len(examples("-")) == 600
    with pytest.raises(BertjaxError, match="damaged"):
        read("cut.parquet", path.read_bytes()[:-9])
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", None]}), path)
    with pytest.raises(BertjaxError, match="row 2: 'text' is null"):
        read(path.name, None, labelled=False)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(BertjaxError, match="pip install pyarrow"):
        read(path.name, None)


def test_xlsx(read, tmp_path, capsys):
    import openpyxl

    book = openpyxl.Workbook()
    for row in ["Scores"], [], [None, "Score", "Text"], [None, 1.234, "NA"], [], [None, 2, 7], [None, 0]:
        book.active.append(row)
    book.create_sheet("Notes")
    book.save(tmp_path / "a.xlsx")
    assert read("a.xlsx", None, read_scored) == [("NA", 1.234), ("7", 2), ("", 0)]
    assert "has 2 sheets" in capsys.readouterr().err
    with pytest.raises(BertjaxError, match="damaged"):
        read("b.xlsx", TABLE)


def test_globs_go_in_order_and_pass_over_folders(tmp_path):
    (tmp_path / "2.csv").write_text("label,text\nz,c\n")
    (tmp_path / "1.csv").write_bytes(TABLE)
    (tmp_path / "3.csv").mkdir()
    assert examples(tmp_path / "*.csv") == [*EXAMPLES, ("c", "z")]


def test_hub_files(store, tmp_path, monkeypatch):
    def resolve_path(path):
        return SimpleNamespace(repo_id="me/set", repo_type="dataset", revision="main", path_in_repo=path.split("/")[-1])

    def download(repo_id, filename, *, repo_type, revision):
        store.get_file(f"{repo_type}s/{repo_id}/{filename}", str(tmp_path / "blob"))
        return tmp_path / "blob"

    store.resolve_path = resolve_path
    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda: store)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert examples("hf://datasets/me/set/*.csv") == [*EXAMPLES, ("c", "z")]
    with pytest.raises(BertjaxError, match="no file that you may read matches hf://datasets/me/set;"):
        examples("hf://datasets/me/set")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: open(tmp_path / "absent"))  # noqa: PTH123, SIM115
    with pytest.raises(BertjaxError, match="cannot read hf://"):
        examples("hf://datasets/me/set/1.csv")


def test_bucket_files(store, monkeypatch):
    monkeypatch.setattr("bertjax.readers.sources.bucket_client", lambda purpose: store)
    records = read_records(["gs://datasets/me/set/*.csv"], DataConfig(), labelled=True)
    assert list(records)[1:] == [("b", "y", "gs://datasets/me/set/1.csv:3"), ("c", "z", "gs://datasets/me/set/2.csv:2")]


def test_a_name_in_a_bucket_comes_before_a_pattern(store, monkeypatch):
    monkeypatch.setattr("bertjax.readers.sources.bucket_client", lambda purpose: store)
    assert len(examples("gs://datasets/me/set/[12].csv")) == 3
    store.pipe_file("datasets/me/set/[12].csv", b"text,label\nd,x\n")
    assert examples("gs://datasets/me/set/[12].csv") == [("d", "x")]


class Endless(io.RawIOBase):
    def __init__(self, start, filling):
        self.next, self.filling, self.given = start, filling, 0

    def read(self, size):
        block, self.next = self.next + self.filling * (size // len(self.filling)), b""
        self.given += len(block)
        assert self.given < RECORD_LIMIT * 1.1, "read on past the limit"
        return block


@pytest.mark.parametrize(
    ("start", "filling"),
    [
        (b"", b"a"),
        (b'{"text": "', b"a"),
        (b'[{"text": "', b"a"),
        (b'{"data": [{"paragraphs": [{"context": "', b"a"),
        (b'text,label\nb,c\n"', b"a" * 999 + b"\n"),
    ],
    ids=["line", "object", "array", "squad", "quote"],
)
def test_a_giant_record_is_refused_without_reading_the_rest(monkeypatch, start, filling):
    pipe_in(monkeypatch, Endless(start, filling))
    with pytest.raises(BertjaxError, match=r"standard input:[13]: .*limit of 16,000,000"):
        examples("-", labelled=False)


def test_a_pipe_is_read_as_it_is_needed(monkeypatch):
    pipe_in(monkeypatch, pipe := Endless(b"", b"some words\n"))
    assert next(read_records(["-"], DataConfig(), labelled=False)).text == "some words"
    assert pipe.given < 1 << 20


def test_a_line_of_squad_may_pass_the_limit_and_takes_little_memory(tmp_path):
    paragraphs = [{"context": "é" + "a" * (20_000 + at), "qas": [{"question": str(at)}]} for at in range(850)]
    (path := tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    assert path.stat().st_size > RECORD_LIMIT
    tracemalloc.start()
    lengths = [len(record.text.context) for record in read_questions([str(path)], DataConfig(), labelled=False)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lengths == list(range(20_001, 20_851))
    assert peak < 2 << 20


@pytest.mark.parametrize("block", [1, 2, 3, 7])
def test_json_may_be_cut_into_blocks_anywhere(read, monkeypatch, block):
    monkeypatch.setattr("bertjax.readers.decoding._BLOCK", block)
    records = [{"label": -12.5e-9, "more": [True, None, {}], "text": '\\"😀\n'}, {"text": "", "label": 12345}]
    for document in records, {"count": 1.5e30, "data": records}:
        assert read("a.json", json.dumps(document), read_scored) == [(one["text"], one["label"]) for one in records]
