"""Doing what an error says gives the right examples."""

import gzip
import json
import re
import zipfile

import openpyxl
import pytest

from bertjax import BertjaxError, DataConfig
from bertjax.readers.choice_records import read_choices
from bertjax.readers.collection import read_corpus, read_judged, read_qrels, read_queries
from bertjax.readers.multilabel_records import read_label_sets
from bertjax.readers.records import read_matches, read_records, read_scored
from bertjax.readers.span_records import read_questions
from bertjax.readers.tag_records import read_tagged
from tests.readers.test_known import REGION, SPAN, flat, lines, prodigy, studio


def tagged(files, data, labelled):
    return [(words.text, label) for words, label, _ in read_tagged(files, data, labelled=labelled)]


def entries(read):
    return lambda files, data, labelled: read(files, data).items()


CLASSES = [("a b", "x"), ("c d", "y")]
PAIRS = [(("a", "b"), None)]
TRIPLES = [(("a", "b", "c"), None)]
TWO_CONTROLS = studio("a b", {"choices": ["x"]})
TWO_CONTROLS["annotations"][0]["result"].append({"from_name": "topic", "value": {"choices": ["y"]}})
YES_AND_NO = lines(prodigy("a", label="x"), prodigy("b", "reject", label="x"))
WORDS = "".join(f"{number} a O\n" for number in range(1, 5))

# The reader, the file, the advice, what follows it, and the examples that must come of that.
CASES = [
    (read_records, "a.csv", "body,label\na b,x\nc d,y\n", "set data.text to its name", {"text": "body"}, CLASSES),
    (read_records, "a.csv", "text,y\na b,x\nc d,y\n", "set data.label to its name", {"label": "y"}, CLASSES),
    (read_records, "a.csv", "p,q\na b,x\nc d,y\n", "the columns' names", {"text": "p", "label": "q"}, CLASSES),
    (read_records, "a.csv", "a b,x\nc d,y\n", "their numbers", {"text": "1", "label": "2"}, CLASSES),
    (read_records, "a.txt", "x\ta b\ny\tc d\n", "their numbers", {"text": "2", "label": "1"}, CLASSES),
    (read_records, "a.csv", "text,label\na b,x\ne,\nc d,y\n", "skip_bad_rows", {"skip_bad_rows": True}, CLASSES),
    (read_records, "a.csv", "text,label\ne,\na b,x\nc d,y\n", "skip_bad_rows", {"skip_bad_rows": True}, CLASSES),
    (
        read_records,
        "a.csv",
        "text,label\na,b,x\n",
        "must be quoted",
        {"content": 'text,label\n"a,b",x'},
        [("a,b", "x")],
    ),
    (
        read_records,
        "a.csv",
        'text,label\n"a" b,x',
        "double those",
        {"content": 'text,label\n"""a"" b",x'},
        [('"a" b', "x")],
    ),
    (read_records, "a.csv", "text,label\na\0,x\n", "remove the byte", {"content": "text,label\na,x"}, [("a", "x")]),
    (
        read_records,
        "a.jsonl",
        lines({"text": {"en": "a"}, "label": "x"}),
        "'text.en'",
        {"text": "text.en"},
        [("a", "x")],
    ),
    (
        read_records,
        "a.jsonl",
        lines({"text": "a", "label": {"name": "x"}}),
        "'label.name'",
        {"label": "label.name"},
        [("a", "x")],
    ),
    (
        read_records,
        "a.jsonl",
        lines({"text": "a", "y": {"x": 1, "z": 0}}),
        "set data.label",
        {"label": "y"},
        [("a", "x")],
    ),
    (
        read_records,
        "a.jsonl",
        lines({"text": "a", "label": ["x", "y"]}),
        "task=multilabel",
        {"reader": read_label_sets},
        [("a", ("x", "y"))],
    ),
    (
        read_records,
        "a.jsonl",
        lines({"text": "a", "cats": {"x": 0}}),
        "task=multilabel",
        {"reader": read_label_sets},
        [("a", ())],
    ),
    (
        read_records,
        "a.jsonl",
        lines(TWO_CONTROLS),
        "'mood', 'topic'; set data.label",
        {"label": "topic"},
        [("a b", "y")],
    ),
    (read_records, "a.jsonl", lines(flat("a b", mood="x")), "set data.label", {"label": "mood"}, CLASSES[:1]),
    (
        read_records,
        "a.jsonl",
        lines(studio("Ada", REGION)),
        "set task=tag",
        {"reader": tagged},
        [("Ada", ((0, 3, "PER"),))],
    ),
    (
        read_records,
        "a.jsonl",
        YES_AND_NO,
        "set data.label=answer",
        {"label": "answer"},
        [("a", "accept"), ("b", "reject")],
    ),
    (
        read_label_sets,
        "a.jsonl",
        YES_AND_NO + lines(prodigy("c", label="y")),
        "set task=classify",
        {"reader": read_records},
        [("a", "x"), ("c", "y")],
    ),
    (
        read_label_sets,
        "a.csv",
        "text,x,n\na,1,1\nb,0,0\nc,0,2\n",
        "data.labels can",
        {"labels": ("x",)},
        [("a", ("x",)), ("b", ()), ("c", ())],
    ),
    (read_scored, "a.csv", "text,stars\na,4\n", "set data.label", {"label": "stars"}, [("a", 4)]),
    (read_scored, "a.csv", 'text,score\na,"2,500"', "decimal points", {"content": "text,score\na,2.500"}, [("a", 2.5)]),
    (read_matches, "a.csv", "anchor,reply\na,b\n", "data.text_pair", {"text_pair": "reply"}, PAIRS),
    (read_matches, "a.csv", "q,positive\na,b\n", "set data.text", {"text": "q"}, PAIRS),
    (read_matches, "a.csv", "p,q\na,b\n", "data.text and data.text_pair", {"text": "p", "text_pair": "q"}, PAIRS),
    (read_matches, "a.txt", "a\tb\n", "their numbers", {"text": "1", "text_pair": "2"}, PAIRS),
    (
        read_matches,
        "a.tsv",
        "a\tb\tc\n",
        "anchor, positive and",
        {"content": "anchor\tpositive\tnegative\na\tb\tc"},
        TRIPLES,
    ),
    (
        read_matches,
        "a.jsonl",
        lines({"q": "a", "good": ["b"], "neg": ["c"]}),
        "data.text_pair",
        {"text": "q", "text_pair": "good"},
        TRIPLES,
    ),
    (tagged, "a.txt", "a Noun\nb Verb\n", r"name it \*.conll", {"name": "a.conll"}, [("a b", ("Noun", "Verb"))]),
    (tagged, "a.conll", WORDS, "to numbers", {"text": "2", "label": "3"}, [("a a a a", ("O",) * 4)]),
    (
        tagged,
        "a.csv",
        "word,tag\na,B-X\nb,I-X\n",
        "sentence_id",
        {"content": "word,tag,sentence_id\na,B-X,1\nb,I-X,1"},
        [("a b", ("B-X", "I-X"))],
    ),
    (
        tagged,
        "a.jsonl",
        lines(studio("a b", {"choices": ["x"]})),
        "set task=classify",
        {"reader": read_records},
        CLASSES[:1],
    ),
    (
        tagged,
        "a.jsonl",
        lines({"text": "Ada", "marks": [SPAN]}),
        "set data.label",
        {"label": "marks"},
        [("Ada", ((0, 3, "PER"),))],
    ),
    (
        tagged,
        "a.jsonl",
        lines({"text": "Ada", "ents": [], "spans": {"sc": [SPAN]}}),
        r"'spans\.sc'",
        {"label": "spans.sc"},
        [("Ada", ((0, 3, "PER"),))],
    ),
    (
        read_choices,
        "a.csv",
        "context,x,y,label\nq,a,b,0\n",
        "choice1",
        {"content": "context,choice1,choice2,label\nq,a,b,0"},
        [(("q", ("a", "b")), 0)],
    ),
    (
        read_questions,
        "a.csv",
        "question,story,answer\nq,a b,b\n",
        "data.text_pair",
        {"text_pair": "story"},
        [(("q", "a b", None), (("b", 2),))],
    ),
    (entries(read_corpus), "a.csv", "id,blurb\n7,a\n", "--corpus-text", {"text": "blurb"}, [("7", "a")]),
    (entries(read_corpus), "a.tsv", "7\ta\tb\n8\tc\td\n", "--corpus-text", {"text": "3"}, [("7", "b"), ("8", "d")]),
    (
        entries(read_queries),
        "a.txt",
        "one\ta b\ntwo\tc d\n",
        "id and text",
        {"content": "id\ttext\none\ta b\ntwo\tc d"},
        [("one", "a b"), ("two", "c d")],
    ),
    (
        entries(read_queries),
        "a.xml",
        '<topic number="7"><gene>a</gene></topic>',
        "--query-text",
        {"text": "gene"},
        [("7", "a")],
    ),
    (
        entries(read_queries),
        "a.xml",
        '<?xml version="1.0"?>\n<q>a</q>',
        "id and text",
        {"content": "id,text\n7,a"},
        [("7", "a")],
    ),
    (
        entries(read_qrels),
        "a.csv",
        "qid,docid,mark\n1,d,2\n",
        "their column score",
        {"content": "qid,docid,score\n1,d,2"},
        [("1", {"d": 2})],
    ),
]


@pytest.mark.parametrize(
    ("reader", "name", "content", "advice", "change", "expected"), CASES, ids=[x[3] for x in CASES]
)
def test_advice(tmp_path, reader, name, content, advice, change, expected):
    def read(reader=reader, name=name, content=content, **data):
        (tmp_path / name).write_text(content)
        return [record[:2] for record in reader([str(tmp_path / name)], DataConfig(**data), labelled=True)]

    with pytest.raises(BertjaxError, match=advice):
        read()
    assert read(**change) == expected


def test_skipping_is_not_advised_where_it_would_leave_nothing(read):
    with pytest.raises(BertjaxError, match=r"the label is empty$"):
        read("a.csv", "text,label\na,\nb,\n")


def test_the_pattern_for_a_folder_finds_its_data(read, tmp_path):
    (tmp_path / "data [1]/train").mkdir(parents=True)
    (tmp_path / "data [1]/README.md").write_text("Notes")
    (tmp_path / "data [1]/train/1.csv").write_text("text,label\na b,x\nc d,y\n")
    with pytest.raises(BertjaxError, match="is a folder") as error:
        read("data [1]", None)
    assert read(re.search("as in '(.*)'", str(error.value))[1], None) == CLASSES


def test_sheets_with_the_same_columns(read, tmp_path):
    book = openpyxl.Workbook()
    for sheet, example in zip((book.active, book.create_sheet("test")), CLASSES, strict=True):
        sheet.append(("text", "label"))
        sheet.append(example)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(BertjaxError, match=r"'Sheet', 'test'; .*hide all but"):
        read("a.xlsx", None)
    book["Sheet"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert read("a.xlsx", None) == CLASSES[1:]


def test_an_archive_is_to_be_unpacked(read, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("admin.jsonl", json.dumps({"text": "a b", "label": ["x"]}))
    with pytest.raises(BertjaxError, match=r"'admin\.jsonl'; unzip it"):
        read("a.zip", None)
    zipfile.ZipFile(tmp_path / "a.zip").extractall(tmp_path)
    assert read("admin.jsonl", None) == CLASSES[:1]
    monkeypatch.setattr("bertjax.readers.decoding.RECORD_LIMIT", 100)
    table = b"text,label\n" + b"a b,x\n" * 5000
    with pytest.raises(BertjaxError, match="unpack it"):
        read("a.csv.gz", gzip.compress(table))
    assert read("a.csv", table) == CLASSES[:1] * 5000


def test_a_file_of_ids_needs_their_texts(read, tmp_path):
    with pytest.raises(BertjaxError, match=r"set data\.queries and data\.corpus"):
        read("a.tsv", "1\t400\t500\n", read_matches)
    (tmp_path / "texts.tsv").write_text("1\ta\n400\tb\n500\tc\n")
    texts = (str(tmp_path / "texts.tsv"),)
    records = read_judged([str(tmp_path / "a.tsv")], DataConfig(queries=texts, corpus=texts))
    assert [record[:2] for record in records] == TRIPLES


def test_a_wrong_guess_of_an_encoding_is_overruled(read):
    table = "text,label\nśrodę,x\n"
    with pytest.raises(BertjaxError, match=r"set data\.encoding"):
        read("a.csv", table.encode("iso8859-2"), encoding="utf-8")
    assert read("a.csv", None, encoding="iso8859-2") == [("środę", "x")]
