import csv
import gzip
import io
import json

import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.core.data_config import DataConfig
from bertjax.data.records import read_records

CLEAN = "text,label\ncafé,a\nNA,b\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content, labelled=True, **data):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [record[:2] for record in read_records([str(tmp_path / name)], DataConfig(**data), labelled=labelled)]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("utf16.csv", CLEAN.encode("utf-16")),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("cr.csv", CLEAN.replace("\n", "\r")),
        ("semicolons.csv", CLEAN.replace(",", ";")),
        ("tabs.txt", CLEAN.replace(",", "\t")),
        ("no_ending", CLEAN),
        ("header.csv", "\n Text , LABEL\ncafé,a \n\n,\nNA,b"),
        ("packed.csv.gz", gzip.compress(CLEAN.encode())),
        ("array.json", '[\n{"sentence": "café", "intent": "a"},\n{"intent": "b", "sentence": "NA"}]'),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == [("café", "a"), ("NA", "b")]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_any_text_survives_its_file(read, name, seed):
    rng = np.random.default_rng(seed)
    pieces = ["a", "é", "字", " ", ",", ";", "\t", '"', "\n", "\u2028", "null", "\\"]
    rows = [("".join(rng.choice(pieces, rng.integers(0, 6))), f"c{index}") for index in range(rng.integers(1, 9))]
    if name == "a.jsonl":
        content = "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in rows)
    else:
        csv.writer(file := io.StringIO(), delimiter="," if name == "a.csv" else "\t").writerows(
            [("text", "label"), *rows]
        )
        content = file.getvalue()
    assert read(name, content) == rows


@pytest.mark.parametrize("last", ["c", 'c"'])
def test_a_stray_quote_in_a_tsv_swallows_no_row(read, last):
    assert read("a.tsv", f'text\tlabel\n"a\t0\nb\t1\n{last}\t0\n') == [('"a', "0"), ("b", "1"), (last, "0")]


def test_pairs_named_columns_and_label_spellings(read):
    assert read("a.csv", "premise,hypothesis,gold_label\na,,x\n") == [(("a", ""), "x")]
    assert read("a.csv", "q,r,y\na,b,c\n", text="r", text_pair="Q", label="y") == [(("b", "a"), "c")]
    lines = "".join(f'{{"text": "a", "label": {label}}}\n' for label in ("1", '"1"', "1.0", "true"))
    assert [label for _, label in read("a.jsonl", lines)] == ["1", "1", "1", "true"]


def test_plain_text_is_one_record_a_line(read, capsys):
    assert read("a.txt", 'Question, then\n\n"b\n', labelled=False) == [("Question, then", None), ('"b', None)]
    assert "skipped 1 blank lines" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body,label\na,b\n", r"a\.csv.*no text column among 'body', 'label'; set data\.text"),
        ("a.csv", "text,Text,label\na,b,c\n", "more than one column"),
        ("a.csv", 'text,label\n"a\nb",c\nd\n', r"a\.csv:4: the row has 1 cells and the header has 2"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', r"a\.csv:3: a quote is not closed"),
        ("a.csv", "text,label\na,\n", r"a\.csv:2: the label is empty"),
        ("a.csv", b"text,label\na,b\n\xc4\xe3\xba\xc3,b\n", r"a\.csv:3: this is not UTF-8"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cut short"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": null, "label": 1}\n', r"a\.jsonl:2: 'text' is null"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": \n', r"a\.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"text": "\\ud800", "label": 1}\n', "not text"),
        ("a.txt", "just text\n", "has no labels"),
    ],
)
def test_errors_name_the_file_line_and_cause(read, name, content, message):
    with pytest.raises(BertjaxError, match=message):
        read(name, content)
