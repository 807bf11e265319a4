import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from bertjax import BertjaxError, DataConfig, Featurizer, Record
from bertjax.inference import predictor
from bertjax.readers.choice_records import read_choices
from bertjax.readers.records import read_matches, read_records, read_scored
from bertjax.readers.rows import Skipped, with_skipped
from bertjax.readers.span_records import read_questions
from bertjax.readers.tag_records import read_tagged
from bertjax.tasks.output import Output
from tests.support.helpers import TINY, TOKENIZER

SKIP = DataConfig(skip_bad_rows=True)
FEATURIZER = Featurizer(TOKENIZER, TINY, 16)


@pytest.fixture
def rows(tmp_path):
    def rows(name, content, reader=read_records):
        (tmp_path / name).write_text(content)
        return reader([str(tmp_path / name)], SKIP, labelled=False)

    return rows


@pytest.mark.parametrize(
    ("name", "content", "reader", "expected"),
    [
        ("a.jsonl", '{}\n{"text": "a"}\n{"text": null}\n\n{"te\nnull\n"b"\n{"text": 1e999}', read_records, "x.xxx.x"),
        ("a.jsonl", '{"text": null}', read_records, "x"),
        ("a.csv", "id,text\n1,a\n2\n,\nid,text\n\n3,b,c\n4,d\n", read_records, ".xxxx."),
        ("a.txt", "one text\n\nanother\n", read_records, ".x."),
        ("a.csv", "anchor,positive\na,b\nc\nd,e\n", read_matches, ".x."),
        ("a.csv", "context,A,B\na,b,c\na,b,\na,b,c\n", read_choices, ".x."),
        ("a.conll", "a O\n\nb O\nc\nd O\n\ne O\n", read_tagged, ".x."),
        ("a.csv", "sentence_id,words\n1,a\n1,f\n,\n2,b\n2,c,d\n3,e\n", read_tagged, ".x."),
        ("a.json", '{"context": "a", "qas": [{"question": null}, {"question": "b"}]}', read_questions, "x."),
    ],
)
def test_a_skipped_row_keeps_its_place(rows, name, content, reader, expected):
    found = list(with_skipped(rows(name, content, reader)))
    assert "".join("x" if isinstance(row, Skipped) else "." for row in found) == expected
    assert list(rows(name, content, reader)) == [row for row in found if isinstance(row, Record)]


def test_a_column_that_no_row_has_is_no_bad_row(rows):
    with pytest.raises(BertjaxError, match=r"a\.jsonl:1: no text column"):
        next(with_skipped(rows("a.jsonl", '{"body": "a"}\n{"body": "b"}')))


class Lengths(predictor.Predictor):
    """Runs no model, and reads out each sequence's length."""

    def run(self, dataset):
        return SimpleNamespace(readout={self.task.field: dataset.lengths[:, None].astype(np.float32)})


def lengths(task):
    return Lengths(task, FEATURIZER, {}, None, None)


@dataclasses.dataclass(frozen=True)
class Fussy(Output):
    def featurize(self, records, featurizer):
        if any(record.text == "help" for record in records):
            raise BertjaxError("no help here")
        return super().featurize(records, featurizer)


LINES = '"a"\n{"text": null}\n"help"\n"a card"\nnull\n'


@pytest.mark.parametrize("chunk", [1, 2, 9])
def test_prediction_gives_one_answer_for_every_row(rows, monkeypatch, chunk):
    monkeypatch.setattr(predictor, "_CHUNK_RECORDS", chunk)
    first, null, late, last, _ = lengths(Fussy("n")).predict(rows("a.jsonl", LINES), True)
    assert (first, last) == ({"n": 3}, {"n": 4})
    assert null["error"].endswith("a.jsonl:2: 'text' is null, not text")
    assert late["error"].endswith("a.jsonl:3: no help here")
    with pytest.raises(BertjaxError, match="no help here"):
        list(lengths(Fussy("n")).predict([Record("help", None, "")]))


@pytest.mark.parametrize("chunk", [1, 9])
def test_a_skipped_row_is_embedded_as_nan(rows, monkeypatch, capsys, chunk):
    monkeypatch.setattr(predictor, "_CHUNK_RECORDS", chunk)
    vectors = np.concatenate(list(lengths(Output("n")).blocks(rows("a.jsonl", LINES))))
    np.testing.assert_array_equal(vectors[:, 0], [3, np.nan, 3, 4, np.nan])
    assert "2 skipped rows keep their places" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reader", "table", "data", "unread"),
    [
        (read_records, "id,text,label,weight\n1,a,x,2", {}, "'weight'"),
        (read_records, "text,hypothesis,label,intent\na,b,x,y", {}, "'hypothesis', 'intent'"),
        (read_records, "id,text,label,intent,date\n1,a,x,y,today", {"label": "intent"}, None),
        (read_scored, "query,passage,negative,score\na,b,c,1", {}, "'negative'"),
        (read_matches, "query,positive,negative,score\na,b,c,1", {}, "'score'"),
        (read_matches, "premise,hypothesis,gold_label\na,b,contradiction", {}, "'gold_label'"),
    ],
)
def test_a_column_with_a_meaningful_name_is_read_or_named(read, capsys, reader, table, data, unread):
    read("a.csv", table, reader, **data)
    said = capsys.readouterr().err
    assert f"are read, and not {unread};" in said if unread else not said


def test_scores_and_negatives_of_pairs(read, tmp_path, capsys):
    assert read("a.csv", "question1,question2,is_duplicate\na,b,0\n", read_matches) == [(("a", "b"), 0)]
    assert read("b.csv", "query,positive,negative,score\na,b,c,1", read_matches) == [(("a", "b", "c"), None)]
    [record] = read_matches([str(tmp_path / "b.csv")], DataConfig(label="score"), labelled=True)
    assert record[:2] == (("a", "b"), 1)
    assert "negatives are not used" in capsys.readouterr().err
