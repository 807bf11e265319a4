"""Files as other tools write them give the examples of a plain file."""

import csv
import io
import json
import random

import numpy as np
import pyarrow.parquet
import pytest

from bertjax import BertjaxError, DataConfig
from bertjax.core.data_config import Listed
from bertjax.readers.multilabel_records import read_label_sets
from bertjax.readers.records import read_matches, read_records, read_scored
from bertjax.readers.span_records import read_questions as read_spans
from bertjax.readers.tag_records import read_tagged
from bertjax.retrieval.faq.support_sets import read_questions


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(*rows):
    writer = csv.DictWriter(file := io.StringIO(), dict.fromkeys(key for row in rows for key in row))
    writer.writeheader()
    writer.writerows(
        {key: json.dumps(x) if isinstance(x, list | dict) else x for key, x in row.items()} for row in rows
    )
    return file.getvalue()


@pytest.fixture
def examples(tmp_path):
    def examples(reader, content, name="a.jsonl", labelled=True, **data):
        (tmp_path / name).write_text(content)
        return [record[:2] for record in reader([str(tmp_path / name)], DataConfig(**data), labelled=labelled)]

    return examples


def studio(text, *values, name="mood", **annotation):
    result = [{"from_name": name, "to_name": "text", "value": value} for value in values]
    return {"id": 1, "data": {"text": text, "label": "a guess"}, "annotations": [{"result": result, **annotation}]}


def flat(text, **controls):
    return {"text": text, "id": 1, **controls, "annotator": 1, "annotation_id": 5}


def prodigy(text, answer="accept", **more):
    tokens = [{"text": text, "start": 0, "end": len(text), "id": 0}]
    return {"text": text, "_input_hash": 1, "_task_hash": 2, "tokens": tokens, **more, "answer": answer}


def passages(*texts):
    return [{"docid": "7", "title": text.partition(" ")[0], "text": text.partition(" ")[2]} for text in texts]


def in_columns(objects):
    return {key: [one[key] for one in objects] for key in objects[0]}


GOOD, BAD = ["Cards come late", "Cards get lost"], ["Fees are low", "Refunds take days"]
RETRIEVAL = {
    "DPR": {
        "question": "my card",
        "answers": ["late"],
        "positive_ctxs": passages(*GOOD),
        "negative_ctxs": passages(BAD[1]),
        "hard_negative_ctxs": passages(BAD[0]),
    },
    "DPR on the Hub": {
        "question": "my card",
        "positive_ctxs": in_columns(passages(*GOOD)),
        "hard_negative_ctxs": in_columns(passages(*BAD)),
    },
    "Tevatron": {"query": "my card", "positive_passages": passages(*GOOD), "negative_passages": passages(*BAD)},
    "FlagEmbedding": {"query": "my card", "pos": GOOD, "neg": BAD},
    "lists": {"query": "my card", "positive": GOOD, "negative": BAD},
    "plurals": {"anchor": "my card", "positives": GOOD, "negatives": BAD},
}


@pytest.mark.parametrize("tool", RETRIEVAL)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_query_and_its_passages(tmp_path, tool, name):
    row = RETRIEVAL[tool]
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / name)
    else:
        (tmp_path / name).write_text({"a.jsonl": lines(row), "a.json": json.dumps([row]), "a.csv": table(row)}[name])

    def read(reader, labelled=True):
        return [record[:2] for record in reader([str(tmp_path / name)], DataConfig(), labelled=labelled)]

    assert read(read_matches) == [(("my card", good, *BAD), None) for good in GOOD]
    assert read(read_scored) == [(("my card", text), float(text in GOOD)) for text in GOOD + BAD]
    assert read(read_scored, labelled=False) == [(("my card", GOOD[0]), None)]


def test_a_query_with_no_positive_is_left_out(examples, capsys):
    rows = RETRIEVAL["DPR"] | {"question": "why", "positive_ctxs": []}, RETRIEVAL["DPR"]
    assert {texts[0] for texts, _ in examples(read_matches, lines(*rows))} == {"my card"}
    assert "left out 1 queries that have no positive" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize("data", [{}, {"text": "1", "text_pair": "2"}])
def test_triples_with_no_header(examples, name, data):
    triples = [("my card", "it is late, as all cards are", "a fee is due"), ("my card", "it is lost", "we pay back")]
    content = "".join("\t".join(triple) + "\n" for triple in triples)
    for written in content, content.replace("\n", "\t\n"):
        assert examples(read_matches, written, name, **data) == [(triple, None) for triple in triples]
    scored = [((query, text), score) for query, *texts in triples for text, score in zip(texts, (1, 0), strict=True)]
    assert examples(read_scored, content, name, **data) == scored


SETS = [("late, again", ["C#", "late"]), ("pay", ["pay"])]
CLASSES = [("late, again", ["late"]), ("pay", ["pay"])]


def cats(names):
    return {name: float(name in names) for name in ("C#", "late", "pay")}


def fasttext(text, names):
    return " ".join([*(f"__label__{name}" for name in names), text])


WRITERS = {
    "studio.json": lambda rows: json.dumps([studio(text, {"choices": names}) for text, names in rows]),
    "studio_min.json": lambda rows: json.dumps([flat(a, sentiment={"choices": b} if b[1:] else b[0]) for a, b in rows]),
    "studio.csv": lambda rows: table(*(flat(a, sentiment={"choices": b} if b[1:] else b[0]) for a, b in rows)),
    "prodigy.jsonl": lambda rows: lines(
        prodigy("no", "reject", accept=["pay"]), *(prodigy(a, accept=b) for a, b in rows), prodigy("no", "ignore")
    ),
    "spacy.jsonl": lambda rows: lines(*({"text": text, "cats": cats(names)} for text, names in rows)),
    "spacy_pairs.jsonl": lambda rows: lines(*([text, {"cats": cats(names)}] for text, names in rows)),
    "spacy_2.json": lambda rows: json.dumps(
        [
            {
                "paragraphs": [
                    {"raw": a, "sentences": [], "cats": [{"label": k, "value": x} for k, x in cats(b).items()]}
                ]
            }
            for a, b in rows
        ]
    ),
    "doccano.jsonl": lambda rows: lines(*({"id": 1, "text": a, "label": b, "Comments": []} for a, b in rows)),
    "doccano_intents.jsonl": lambda rows: lines(*({"id": 1, "text": a, "cats": b, "entities": []} for a, b in rows)),
    "doccano.csv": lambda rows: table(*({"id": 1, "text": a, "label": "#".join(b), "Comments": ""} for a, b in rows)),
    "doccano_data.csv": lambda rows: table(*({"id": 1, "data": a, "label": "#".join(b)} for a, b in rows)),
    "doccano.txt": lambda rows: table(*({"": fasttext(*row) + " __comment__hm"} for row in rows)).partition("\n")[2],
    "fasttext.train": lambda rows: "".join(fasttext(*row) + "\n" for row in rows),
    "fasttext_last.tsv": lambda rows: "".join(f"{text}\t{fasttext('', names)}\n" for text, names in rows),
}


@pytest.mark.parametrize("name", WRITERS)
def test_classes(examples, name):
    one_each = WRITERS[name](CLASSES)
    assert examples(read_records, one_each, name) == [(text, names[0]) for text, names in CLASSES]
    assert examples(read_questions, one_each, name, labelled=None) == examples(read_records, one_each, name)
    assert examples(read_label_sets, WRITERS[name](SETS), name) == [(text, tuple(names)) for text, names in SETS]
    texts = [text for text, _ in examples(read_records, one_each, name, labelled=False) if text != "no"]
    assert texts == [text for text, _ in CLASSES]
    with pytest.raises(BertjaxError, match="set task=multilabel"):
        examples(read_records, WRITERS[name](SETS), name)


SPAN = {"start": 0, "end": 3, "label": "PER"}
REGION = {"start": 0, "end": 3, "text": "Ada", "labels": ["PER"]}


@pytest.mark.parametrize(
    "rows",
    [
        [prodigy("Ada", spans=[SPAN]), prodigy("Bo", "reject", spans=[]), prodigy("sang"), prodigy("Cy", "ignore")],
        [studio("Ada", REGION, {"choices": ["good"]}), studio("sang")],
        [flat("Ada", ner=[REGION], label="good"), flat("sang", label="bad")],
        [{"text": "Ada", "ents": [SPAN], "spans": {}, "tokens": [SPAN]}, {"text": "sang", "ents": []}],
        [{"id": 1, "data": "Ada", "label": [[0, 3, "PER"]]}, {"id": 2, "data": "sang", "label": []}],
    ],
)
def test_entities(examples, rows):
    found = [(words.text, entities) for words, entities in examples(read_tagged, lines(*rows))]
    assert found == [("Ada", ((0, 3, "PER"),)), ("sang", ())]
    assert len(examples(read_tagged, lines(*rows), labelled=False)) == len(rows)


WAITING = {"text": "b", "id": 2, "annotator": None, "annotation_id": None}


@pytest.mark.parametrize(
    ("reader", "name", "content"),
    [
        (read_tagged, "a.jsonl", lines(flat("Ada", label=[REGION]), WAITING)),
        (read_tagged, "a.csv", table(flat("Ada", label=[REGION]), WAITING)),
        (read_label_sets, "a.csv", table(flat("a", label="x"), WAITING)),
        (read_label_sets, "a.jsonl", lines(studio("a", {"choices": ["x"]}), studio("b", was_cancelled=True))),
        (read_records, "a.jsonl", lines(studio("a", {"choices": ["x"]}), studio("b") | {"annotations": []})),
        (read_records, "a.jsonl", lines({"text": "a", "label": ["x"]}, {"text": "b", "label": []})),
        (read_label_sets, "a.txt", "__label__x a\n b\n"),
        (read_label_sets, "a.jsonl", lines({"text": "a", "cats": {"x": 1, "y": 0}}, {"text": "b", "cats": {"x": 1}})),
        (read_label_sets, "a.jsonl", lines({"text": "a", "cats": {"x": 1}}, {"text": "b", "cats": {}})),
        (read_label_sets, "a.jsonl", lines({"text": "a", "cats": {"x": 1}}, {"text": "b", "cats": {"x": 0.7}})),
        (read_tagged, "a.jsonl", lines({"text": "Ada", "ents": [SPAN]}, {"text": "Bob", "tokens": [SPAN]})),
        (read_tagged, "a.jsonl", lines(prodigy("Ada", spans=[SPAN]), prodigy("Bob", None))),
        (read_tagged, "a.jsonl", lines(prodigy("Ada", spans=[SPAN]), prodigy("Bob", spans=[SPAN], _view_id="ner"))),
        (read_matches, "a.csv", "question,answer\na,x\nb,\n"),
    ],
)
def test_a_row_whose_labels_are_not_known_is_a_bad_one(examples, reader, name, content):
    with pytest.raises(BertjaxError, match=r"a\.\w+:[23]: .*set data.skip_bad_rows=true"):
        examples(reader, content, name)
    assert len(examples(reader, content, name, skip_bad_rows=True)) == 1
    assert len(examples(reader, content, name, labelled=False)) == 2


def test_a_text_for_which_nothing_was_chosen_has_no_labels(examples):
    for rows in [studio("a"), studio("b", {"choices": ["x, y"]})], [flat("a"), flat("b", mood="x, y")]:
        assert examples(read_label_sets, lines(*rows), label="mood") == [("a", ()), ("b", ("x, y",))]
        with pytest.raises(BertjaxError, match="no column 'moody'"):
            examples(read_label_sets, lines(*rows), label="moody")


def test_ratings_and_taxonomies(examples):
    assert examples(read_scored, lines(studio("a", {"rating": 4}))) == [("a", 4)]
    assert examples(read_scored, lines(flat("a", rating=[{"rating": 4}]))) == [("a", 4)]
    assert examples(read_records, lines(studio("a", {"taxonomy": [["card", "late"]]}))) == [("a", "card/late")]


def test_answers_of_yes_and_no(examples):
    one = lines(prodigy("a", label="x"), prodigy("b", "reject", label="x"), prodigy("c", "ignore", label="x"))
    assert examples(read_label_sets, one) == [("a", ("x",)), ("b", ())]
    assert examples(read_records, one + lines(prodigy("d", label="y"))) == [("a", "x"), ("d", "y")]


def test_hashes_in_a_plain_table(examples):
    assert examples(read_label_sets, "text,label\na,x#y\nb,x\n", "a.csv") == [("a", ("x", "y")), ("b", ("x",))]
    assert examples(read_label_sets, "text,label\na,x#y\nb,C#\n", "a.csv") == [("a", ("x#y",)), ("b", ("C#",))]


def test_tables_that_only_resemble_a_known_layout(examples):
    assert examples(read_label_sets, "text,cats,dogs\na,1,0\n", "a.csv") == [("a", ("cats",))]
    assert examples(read_label_sets, "id,text,label,Comments\n1,a,x;y,\n", "a.csv") == [("a", ("x", "y"))]
    assert examples(read_records, "label\ttext\n__label__1\ta\n__label__2\tb\n", "a.tsv")[0] == ("a", "__label__1")
    assert examples(read_records, lines({"text": "a", "label": "x", "cats": ["Tom"]})) == [("a", "x")]
    assert examples(read_records, lines({"data": {"text": "a", "label": "x"}})) == [("a", "x")]


def test_known_layouts_in_python():
    rows = Listed([("a", {"cats": {"x": True, "y": False}})])
    assert next(read_records([rows], DataConfig(), labelled=True))[:2] == ("a", "x")
    assert next(read_matches([Listed([RETRIEVAL["DPR"]])], DataConfig(), labelled=True)).text[1] == GOOD[0]


def test_rows_as_pandas_gives_them():
    rows = Listed([prodigy("Ada", spans=np.array([SPAN, SPAN])), prodigy("sang", spans=np.nan)])
    assert [len(record.label) for record in read_tagged([rows], DataConfig(), labelled=True)] == [2, 0]


def damaged(value, rng):
    """With one part, at any depth, swapped for a value of another kind."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.15:
        return rng.choice([None, 1, -1.5, "", " ", "x", [], [None], [[]], ["x"], [{}], {}, {"x": 1}, {"x": "y"}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = damaged(value[key], rng)
    return changed


@pytest.mark.parametrize("reader", [read_records, read_label_sets, read_scored, read_matches, read_tagged])
def test_a_damaged_row_is_read_or_refused_with_its_file(examples, reader):
    rng = random.Random(0)
    rows = [
        *RETRIEVAL.values(),
        studio("Ada", REGION, {"choices": ["x"]}),
        flat("Ada", label={"choices": ["x"]}, ner=[REGION]),
        prodigy("Ada", spans=[SPAN], accept=["x"]),
        prodigy("Ada", label="x"),
        {"text": "Ada", "ents": [SPAN], "cats": cats([]), "spans": {"sc": [SPAN]}, "tokens": [SPAN]},
        {"id": 1, "text": "Ada", "annotations": [SPAN], "annotation_approver": None},
        ["Ada", {"entities": [[0, 3, "PER"]], "cats": cats(["pay"])}],
    ]
    for row in rows * 15:
        try:
            examples(reader, json.dumps(rng.sample([row, damaged(row, rng)], 2)), "a.json")
        except BertjaxError as error:
            assert "a.json" in str(error)


NESTED = {"post": {"body": "a", "a.b": "b"}, "votes": [{"tags": ["x", "y"]}, {"tags": ["z"]}], "post.id": "c"}


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", lines), ("a.csv", table)])
@pytest.mark.parametrize(
    ("text", "label", "expected"),
    [
        ("post.body", "votes.0.tags", ("a", ("x", "y"))),
        ("post.a.b", "votes[-1].tags[0]", ("b", ("z",))),
        ("post.id", "votes.tags", ("c", ("x", "y", "z"))),
    ],
)
def test_a_column_may_be_a_path(examples, name, write, text, label, expected):
    content = write(NESTED | {"text": "not this"})
    assert examples(read_label_sets, content, name, text=text, label=label) == [expected]
    with pytest.raises(BertjaxError, match=r"no column 'votes\.2\.tags'"):
        examples(read_label_sets, content, name, text=text, label="votes.2.tags")


@pytest.mark.parametrize("others", [{}, {"id": 1, "Comments": ""}])
def test_labels_are_split_at_hashes_in_any_row(examples, others):
    rows = [{"text": "a", "label": "x", **others}] * 1001 + [{"text": "b", "label": "x#y", **others}]
    assert examples(read_label_sets, table(*rows), "a.csv")[-1] == ("b", ("x", "y"))
    listed = table({"text": "a", "label": ["C#", "x"], **others})
    assert examples(read_label_sets, listed, "a.csv") == [("a", ("C#", "x"))]


def test_a_control_that_only_later_tasks_use_is_not_mixed_in(examples):
    late = studio("b", {"choices": ["sad"]})
    late["annotations"][0]["result"].append({"from_name": "topic", "value": {"choices": ["card"]}})
    content = lines(*[studio("a", {"choices": ["glad"]})] * 1001, late)
    with pytest.raises(BertjaxError, match=r"1002: the tasks have the labels 'mood', 'topic'; set data\.label"):
        examples(read_label_sets, content)
    assert examples(read_label_sets, content, label="mood")[-1] == ("b", ("sad",))


def test_a_fasttext_label_with_a_comma_does_not_become_text(examples):
    content = "__label__x a\n__label__x __label__food,drink b\n"
    with pytest.raises(BertjaxError, match="2: a label holds a comma"):
        examples(read_label_sets, content, "a.txt")
    assert examples(read_label_sets, content.replace(",", "-"), "a.txt")[1] == ("b", ("x", "food-drink"))
    assert examples(read_label_sets, content.replace(",", " "), "a.txt")[1] == ("drink b", ("x", "food"))


def test_negatives_that_only_later_rows_have_are_not_lost(examples):
    row = {"anchor": "a", "positive": "b", "score": 1, "negatives": []}
    content = lines(*[row] * 1001, row | {"negatives": ["c"]})
    with pytest.raises(BertjaxError, match="1002: the row has both a score and negatives"):
        examples(read_matches, content)
    assert examples(read_matches, content, label="score")[-1] == (("a", "b"), 1)
    assert examples(read_matches, content.replace('"score": 1, ', ""))[-1] == (("a", "b", "c"), None)


def test_a_rejected_task_is_left_out_whatever_row_comes_first(examples):
    content = lines({"text": "a", "label": "x"}, prodigy("b", "reject", label="y"), prodigy("c", label="y"))
    assert examples(read_records, content) == [("a", "x"), ("c", "y")]


def test_words_whose_ids_are_not_plain_numbers_are_all_read(examples):
    content = "1-1\tAda\tB-PER\n1-2\tsang\tO\n"
    [(words, tags)] = examples(read_tagged, content, "a.conll", text="2", label="3")
    assert (words.text, tags) == ("Ada sang", ("B-PER", "O"))


@pytest.mark.parametrize("flag", [True, 1.0, "yes"])
def test_an_impossible_question_has_no_answer(examples, flag):
    row = {"question": "who", "context": "Ada sang", "answer": "Ada", "is_impossible": flag}
    assert examples(read_spans, lines(row))[0][1] == ()


def test_a_record_with_an_array_called_data_is_not_taken_for_a_wrapper(examples):
    content = json.dumps({"data": [{"text": "inner", "label": "x"}], "text": "outer", "label": "y"})
    with pytest.raises(BertjaxError, match=r"both a text and an array called data; .* \.jsonl"):
        examples(read_records, content, "a.json")
    assert examples(read_records, content, "a.jsonl") == [("outer", "y")]
