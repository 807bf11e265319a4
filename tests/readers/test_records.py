import csv
import gzip
import io
import itertools
import json

import numpy as np
import pytest

from bertjax import BertjaxError, DataConfig
from bertjax.core.data_config import Listed
from bertjax.core.run_config import read_run_config
from bertjax.readers.multilabel_records import read_label_sets
from bertjax.readers.records import read_matches, read_records, read_scored, records_from
from tests.support.helpers import public_data
from tests.support.reading import (
    listed,
)

CLEAN = "text,label\ncafé,a\nNA,b\n"
HEADLESS = [("the first text", "x"), ("a second one", "y"), ("one more text", "x"), ("and the last", "y")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("utf16.csv", CLEAN.encode("utf-16")),
        ("unmarked.csv", CLEAN.encode("utf-16-be")),
        ("utf32.csv", CLEAN.encode("utf-32")),
        ("unmarked_le.csv", CLEAN.encode("utf-16-le")),
        ("windows.csv", CLEAN.encode("cp1252")),
        ("title.csv", "Tickets,\nExported on Dec 1, 2020\n\n" + CLEAN),
        ("named.csv", "Sentiment\n" + CLEAN.replace(",", ";")),
        ("excel.csv", "sep=;\ntext;label;;\ncafé;a;;\nNA;b\n"),
        ("joined.csv", CLEAN.replace("NA", "text,label\nNA")),
        ("wrapped.json", '{"v": 1, "data": [{"text": "café", "label": "a"}, {"text": "NA", "label": "b"}], "w": 2}'),
        ("lines.json", '{"text": "café", "label": "a"}\n{"text": "NA", "label": "b"}\n'),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("cr.csv", CLEAN.replace("\n", "\r")),
        ("semicolons.csv", CLEAN.replace(",", ";")),
        ("tabs.txt", CLEAN.replace(",", "\t")),
        ("no_ending", CLEAN),
        ("header.csv", "\n Text , LABEL\ncafé,a \n\n,\nNA,b"),
        ("packed.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("array.json", '[\n{"sentence": "café", "intent": "a"},\n{"intent": "b", "sentence": "NA"}]'),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == [("café", "a"), ("NA", "b")]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.json"])
def test_any_text_survives_its_file(read, name, seed):
    rng = np.random.default_rng(seed)
    pieces = ["a", "é", "字", " ", ",", ";", "\t", '"', "\n", "\u2028", "null", "\\"]
    rows = [("".join(rng.choice(pieces, rng.integers(0, 6))), f"c{index}") for index in range(rng.integers(1, 9))]
    if name == "a.jsonl":
        content = "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in rows)
    elif name == "a.json":
        content = json.dumps([{"text": text, "label": label} for text, label in rows], indent=seed % 3 or None)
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
        ("a.csv", b"text,label\na,b\nc\0,b\n", r"a\.csv:3: .*NUL byte"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": null, "label": 1}\n', r"a\.jsonl:2: 'text' is null"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": \n', r"a\.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"text": "\\ud800", "label": 1}\n', "not text"),
        ("a.json", '[{"text": "a", "label": 1},\n{"text": "b" "label": 1}]', r"a\.json:2: not valid JSON"),
        ("a.json", '[{"text": "a", "label": 1},\n{"text": "b", "label": 1}', r"a\.json:2: not valid JSON"),
        ("a.csv", "text,label\né,b\n".encode() + b"\xc3\xa9\xe2\x80,b\n", r"a\.csv:3: this is not UTF-8"),
        (
            "a.csv",
            "one text,x,1\ntwo texts,y,1\nthree texts,x,2\nand four,y,2\n",
            "'one text'.*data.label to its number",
        ),
        ("a.csv", "Customer words,Stars\nvery good indeed,5\nnot so good,1\n", "no text column among 'Customer words'"),
        ("a.csv", "0,1\nvery good indeed,1\nnot so good,1\nbad and worse,0\n", "no text column among '0', '1'"),
        ("a.txt", "just text\n", "has no labels"),
    ],
)
def test_errors_name_the_file_line_and_cause(read, name, content, message):
    with pytest.raises(BertjaxError, match=message):
        read(name, content)


def test_windows_1252_is_announced_and_keeps_bytes_that_look_like_utf8(read, capsys):
    assert read("a.csv", "text,label\n„Fuß“ für 5 €,a\n".encode("cp1252")) == [("„Fuß“ für 5 €", "a")]
    assert capsys.readouterr().err.count("seems to be cp1252") == 1


def test_a_tsv_is_quoted_or_not_as_a_whole(read):
    assert read("a.tsv", 'text\tlabel\n"a ""b"""\t0\n"c"\t1\n') == [('a "b"', "0"), ("c", "1")]
    assert read("a.tsv", 'text\tlabel\n"c"\t1\n"a" b\t0\n') == [('"c"', "1"), ('"a" b', "0")]


def test_stray_quotes_far_into_a_quoted_tsv_are_an_error(read):
    rows = f'"{"a" * 100_000}"\t0\n' * 45
    with pytest.raises(BertjaxError, match=r"a\.tsv:47: a stray quote"):
        read("a.tsv", f'text\tlabel\n{rows}"b\t1\nc"\t0\n')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'text\tlabel\n"a\t0\nshort\nb\t1\n'),
        ("a.jsonl", '{"text": "\\"a", "label": 0}\n\n{"text\n{"text": "b", "label": 1}'),
    ],
)
def test_bad_rows_are_skipped_only_on_request_and_counted(read, capsys, name, content):
    with pytest.raises(BertjaxError, match=f"{name}:3: .*data.skip_bad_rows"):
        read(name, content)
    assert read(name, content, skip_bad_rows=True) == [('"a', "0"), ("b", "1")]
    assert "skipped 1 bad rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "row"), [("a.csv", "{1},{0}"), ("a.csv", "{0};{1}"), ("a.tsv", "gj04\t{1}\t\t{0}"), ("a.txt", "{0}\t{1}")]
)
def test_evident_columns_need_no_header(read, capsys, name, row):
    assert read(name, "".join(row.format(*example) + "\n" for example in HEADLESS)) == HEADLESS
    assert "has no header" in capsys.readouterr().err


def test_no_header_under_a_title_and_with_an_empty_label_set(read):
    table = "Report\n\n" + "".join(f"{text}\t{label}\n" for text, label in HEADLESS) + "nothing at all\t\n"
    assert [labels for _, labels in read("a.tsv", table, read_label_sets)] == [("x",), ("y",), ("x",), ("y",), ()]


def test_columns_by_number(read):
    data = read_run_config({"data": {"text": 3, "text_pair": "1", "label": 2}}).data
    assert read("a.txt", "a,x,b\nc,y,d\n", **vars(data)) == [(("b", "a"), "x"), (("d", "c"), "y")]
    with pytest.raises(BertjaxError, match=r"no column '3'.*starts 'a', 'x'"):
        read("a.csv", "a,x\n", **vars(data))


def test_a_label_that_is_also_a_column_name_makes_no_header(read):
    rows = [(text, {"x": "question", "y": "review"}[label]) for text, label in HEADLESS]
    assert read("a.csv", "".join(f"{text},{label}\n" for text, label in rows)) == rows


def test_doubtful_rows_are_kept_with_a_notice(read, capsys):
    assert read("a.csv", "text,label\na,Card\n,card\n") == [("a", "Card"), ("", "card")]
    notices = capsys.readouterr().err
    assert "1 examples have an empty text" in notices


def test_labels_beside_seq_in(read, tmp_path):
    (tmp_path / "label").write_text("x\ny\n")
    assert read("seq.in", "text, label\nb\n") == read("", None) == [("text, label", "x"), ("b", "y")]
    for texts in "a\n", "a\nb\nc\n":
        with pytest.raises(BertjaxError, match=r"no text|the label is empty"):
            read("seq.in", texts)


@pytest.mark.parametrize(
    "cell", ["4,27", "4; 27", "4|27", "[4, 27]", "['4', '27']", "['4' '27']", "[ 4 27]", [4, "27", 4]]
)
def test_label_sets(read, cell):
    lines = [json.dumps({"text": "a", "labels": labels}) for labels in (cell, "", [], 3, [0, 1, 1])]
    expected = [("4", "27"), (), (), ("3",), ("1", "2")]
    assert read("a.jsonl", "\n".join(lines), read_label_sets) == [("a", labels) for labels in expected]


def test_label_sets_from_a_column_each(read):
    table = "id,text,author,price,quality\n0,a,ann,1E+00,TRUE\n1,b,bo,0,\n2,c,cy,{},1\n"
    assert read("a.csv", table.format(0), read_label_sets) == [
        ("a", ("price", "quality")),
        ("b", ()),
        ("c", ("quality",)),
    ]
    assert read("a.csv", table.format(0), read_label_sets, labels=("price",))[0] == ("a", ("price",))
    with pytest.raises(BertjaxError, match=r"a\.csv:4: 'price' is '2', not 0 or 1"):
        read("a.csv", table.format(2), read_label_sets)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["2.500", " -1e-1", "1,234.5", "−3"], [2.5, -0.1, 1234.5, -3]),
        (["2,500", "0,250", "1.234,5"], [2.5, 0.25, 1234.5]),
        (["2,500", "3"], r"a\.csv:2: the score '2,500' may have"),
        (["2,5", "1.234"], r"a\.csv:3: the score '1.234' may have"),
        *(([bad], "not a finite number") for bad in ("nan", "inf", "1e999", "", "1_0", "1,2,3")),
    ],
)
def test_scores(read, written, expected):
    table = "text;score\n" + "".join(f"a;{score}\n" for score in written)
    if isinstance(expected, str):
        with pytest.raises(BertjaxError, match=expected):
            read("a.csv", table, read_scored)
    else:
        assert read("a.csv", table, read_scored) == [("a", score) for score in expected]


def test_scored_pairs_with_no_header(read):
    table = "a man sings;he is singing;4,5\nit is raining;a dog runs;0,2\n"
    assert read("a.csv", table, read_scored)[1] == (("it is raining", "a dog runs"), 0.2)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.jsonl"])
def test_a_blank_file_has_no_records(read, name):
    assert read(name, " ") == read(name, "") == []


def test_matches(read):
    table = "negative_2,positive,anchor,negative_1\nd,b,a,c\n,b,a,\n"
    assert read("a.csv", table, read_matches) == [(("a", "b", "c", "d"), None), (("a", "b"), None)]
    line = '{"query": "a", "positive": "b", "negatives": ["c", "d"]}'
    assert read("a.jsonl", line, read_matches) == [(("a", "b", "c", "d"), None)]
    assert read("a.csv", "question,answer,score\na,b,0.5\n", read_matches) == [(("a", "b"), 0.5)]
    assert listed(read_matches, [("a", "b", "c"), ("a", "b", 1)]) == [(("a", "b", "c"), None), (("a", "b"), 1.0)]
    with pytest.raises(BertjaxError, match="no second text"):
        read("a.csv", CLEAN, read_matches)


def test_python_examples_are_streamed():
    endless = itertools.cycle(["a", ("b", ""), {"query": "c", "passage": "d"}])
    assert [record.text for record in itertools.islice(records_from(endless), 3)] == ["a", ("b", ""), ("c", "d")]


@pytest.mark.parametrize("texts", ["one", {"text": ["a"]}, 3, [None], [("a", "b", "c")], [("a", 1)], ["\ud800"]])
def test_python_input_that_is_not_texts(texts):
    with pytest.raises(BertjaxError, match="texts"):
        list(records_from(texts))


def test_examples_in_the_config():
    examples = [{"body": "a", "label": 1}, ("b", np.int64(0)), ["c", "d", "x"]]
    data = read_run_config({"data.train": iter(examples), "data.eval": ["a.csv"], "data.text": "body"}).data
    assert data.eval == ("a.csv",)
    assert list(read_records(data.train, data, labelled=True)) == [
        ("a", "1", "data.train[0]"),
        ("b", "0", "data.train[1]"),
        (("c", "d"), "x", "data.train[2]"),
    ]
    assert [record.text for record in read_records(data.train, data, labelled=False)] == ["a", "b", ("c", "d")]
    with pytest.raises(BertjaxError, match=r"texts\[0\]: 'label' is nan"):
        list(read_records([Listed([("a", float("nan"))])], data, labelled=True))


@pytest.mark.parametrize(
    ("name", "reader", "count", "label"),
    [
        ("glue-cola/dev.tsv", read_records, 1043, "1"),
        ("glue-mrpc/dev.tsv", read_records, 408, "1"),
        ("glue-stsb/original/sts-test.tsv", read_scored, 1379, 2.5),
        ("goemotions/dev.tsv", read_label_sets, 5426, ("27",)),
        ("banking77/test.csv", read_records, 3080, "card_arrival"),
        ("clinc150/fewshot/train_5", read_records, 750, "accept_reservations"),
    ],
)
def test_public_files_as_they_are(name, reader, count, label):
    records = list(reader([str(public_data(name))], DataConfig(), labelled=True))
    assert (len(records), records[0].label) == (count, label)


def test_query_pos_neg_makes_a_record_of_each_positive(tmp_path):
    def texts(name, content, labelled=True, **keys):
        (tmp_path / name).write_text(content)
        return [one.text for one in read_matches([str(tmp_path / name)], DataConfig(**keys), labelled=labelled)]

    lines = '{"query": "q", "pos": ["a", "b"], "neg": ["c", "d"]}\n{"query": "r", "pos": "[1]", "neg": []}\n'
    assert texts("a.jsonl", lines) == [("q", "a", "c", "d"), ("q", "b", "c", "d"), ("r", "[1]")]
    assert texts("a.jsonl", lines, labelled=False) == [("q", "a", "c", "d"), ("r", "[1]")]
    table = "query,pos,neg\nq,['a'],c\n"
    assert texts("a.csv", table) == texts("a.csv", table, text_pair="pos") == [("q", "a", "c")]
    for cell, problem in ("[]", "'pos' has no text"), ("[7]", "not a text or a list of texts"):
        with pytest.raises(BertjaxError, match=f"a.jsonl:1: .*{problem}"):
            texts("a.jsonl", f'{{"query": "q", "pos": {cell}}}')
