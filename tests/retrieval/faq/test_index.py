import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bertjax import BertjaxError, FaqIndex
from bertjax.inference.predictor import Predictor
from tests.retrieval.faq.samples import BERT, COSINE, LABELS, RELATION, REQUEST, TEXTS
from tests.support.helpers import ROOT

QUERIES = REQUEST["query_set"][:3]
STORED = ROOT / "tests/stored/faq_v1.index"


@pytest.fixture
def index(model):
    return FaqIndex(model, TEXTS, LABELS)


def assert_same_answers(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["ranking"] == [one | {"score": pytest.approx(one["score"], abs=2e-3)} for one in theirs["ranking"]]


@pytest.mark.parametrize("method", ["nearest", "probe"])
def test_an_example_finds_itself(model, method):
    index = FaqIndex(model, np.array(TEXTS), iter(LABELS), method=method, threshold=-1)
    assert (index.method, index.labels, len(index)) == (method, ("account", "billing", "shipping"), 6)
    for text, label, answer in zip(TEXTS, LABELS, index.query(TEXTS, top_k=2), strict=True):
        best, second = answer["ranking"]
        assert answer["label"] == best["label"] == label and best["example"] == text
        assert answer["score"] == best["score"] > second["score"]
    assert len(index.query("my card", top_k=9)[0]["ranking"]) == 3 and index.query([]) == []


def test_prototypes_are_modelscopes():
    answers = FaqIndex(COSINE / "model", TEXTS, LABELS, method="prototype").query(REQUEST["query_set"])
    for answer, expected in zip(answers, json.loads((COSINE / "response.json").read_text())["output"], strict=True):
        assert [one["score"] for one in answer["ranking"]] == pytest.approx(
            [one["score"] for one in expected], abs=1e-5
        )


def test_an_answer_does_not_depend_on_the_other_queries(index):
    assert_same_answers(index.query("my card"), index.query(["my card", "where is my order " * 9])[:1])


def test_a_question_below_the_threshold_is_ranked_but_not_answered(model):
    answer = FaqIndex(model, TEXTS, LABELS, threshold=1.1).query("my card")[0]
    assert answer["label"] is None and len(answer["ranking"]) == 3
    index = FaqIndex(model, TEXTS[:3], LABELS[:3], out_of_scope=["refund zebra", *QUERIES[:2]])
    assert [answer["label"] for answer in index.query(["refund zebra", TEXTS[0]])] == [None, LABELS[0]]


def test_adding_and_removing_embed_only_what_is_new(model, index, monkeypatch):
    changed, expected = FaqIndex(model, [*TEXTS[:3], "the", "a", "is"], [*LABELS[:3], 7, 7, 8]), index.query(QUERIES)
    assert changed.query("the")[0]["ranking"][0]["label"] == 7
    embedded, run = [], Predictor.run
    monkeypatch.setattr(Predictor, "run", lambda self, texts: embedded.append(len(texts)) or run(self, texts))
    changed.add(TEXTS[3:], LABELS[3:])
    changed.remove("is", labels="7")
    assert changed.threshold == pytest.approx(index.threshold, abs=1e-4) and embedded == [3]
    assert_same_answers(changed.query(QUERIES), expected)


def test_a_refused_change_changes_nothing(index):
    with pytest.raises(BertjaxError, match="has no 'refunds', so nothing was removed"):
        index.remove(TEXTS[0], labels=["refunds"])
    with pytest.raises(BertjaxError, match="leave the support set empty"):
        index.remove(TEXTS)
    with pytest.raises(BertjaxError, match="2 texts and 1 labels"):
        index.add(["a", "the"], "b")
    with pytest.raises(BertjaxError, match="top_k must be"):
        index.query("a", top_k=0)
    assert len(index) == 6


def test_a_text_with_two_labels_counts_for_both(model, capsys):
    index = FaqIndex(model, ["my card", "my card", "reset password"], ["a", 2, "c"], method="nearest")
    assert "more than one label, and count as an example of each: 'my card'" in capsys.readouterr().err
    assert {one["label"] for one in index.query("my card", top_k=2)[0]["ranking"]} == {"a", 2}


@pytest.mark.parametrize(
    ("texts", "labels", "options", "message"),
    [
        ([], [], {}, "the support set is empty"),
        (["a", None], [1, 2], {}, r"texts\[1\] must be a string"),
        (["a", "the"], [1, None], {}, r"labels\[1\] must be a number or a string"),
        (["a"], [1], {"method": "prob"}, "did you mean 'probe'"),
        (["a"], [1], {"threshold": float("nan")}, "threshold must be a number"),
    ],
)
def test_bad_arguments(model, texts, labels, options, message):
    with pytest.raises(BertjaxError, match=message):
        FaqIndex(model, texts, labels, **options)


@pytest.mark.parametrize("method", ["auto", "nearest"])
def test_a_saved_index_answers_and_grows_the_same(model, method, tmp_path):
    index = FaqIndex(model, TEXTS, [1, "账户", 2.5, 1, "账户", 1], method=method, out_of_scope="zebra", max_length=6)
    index.save(tmp_path / "faq")
    loaded = FaqIndex.load(tmp_path / "faq", model)
    for _ in range(2):
        assert loaded.query(QUERIES) == index.query(QUERIES) and loaded.threshold == index.threshold
        for one in index, loaded:
            one.add("refund my card", "refund")


def test_version_1_still_opens(model):
    index = FaqIndex.load(STORED, model)
    assert index.method == "probe" and [one["ranking"][0]["label"] for one in index.query(TEXTS)] == LABELS


def test_a_failed_save_keeps_the_old_file_and_other_files_are_never_replaced(index, tmp_path, monkeypatch):
    (tmp_path / "faq.csv").write_text("text,label\n")
    for path in tmp_path, tmp_path / "faq.csv":
        with pytest.raises(BertjaxError, match="exists and is not a bertjax FAQ index"):
            index.save(path)
    index.save(tmp_path / "faq")
    before = (tmp_path / "faq").read_bytes()

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", fail)
    with pytest.raises(BertjaxError, match="No space left"):
        index.save(tmp_path / "faq")
    assert (tmp_path / "faq").read_bytes() == before and len(list(tmp_path.iterdir())) == 2


def test_damage_a_newer_version_and_another_model_are_refused(model, tmp_path):
    whole, path = STORED.read_bytes(), tmp_path / "faq"
    for content in whole[:-30], whole[:700] + bytes([whole[700] ^ 1]) + whole[701:], b"text,label\n":
        path.write_bytes(content)
        with pytest.raises(BertjaxError, match="cut short, damaged or not a bertjax FAQ index"):
            FaqIndex.load(path, model)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("faq.json", '{"version": 3}')
    with pytest.raises(BertjaxError, match=r"version 3 .* upgrade bertjax"):
        FaqIndex.load(path, model)
    with pytest.raises(BertjaxError, match="built with another model"):
        FaqIndex.load(STORED, COSINE / "model")


def table(path, header, *columns):
    path.write_text("\n".join([header, *map(",".join, zip(*columns, strict=True))]))
    return path


def test_the_command_line_ranks_and_scores(cli, tmp_path):
    files = "--support", table(tmp_path / "faq.csv", "question,answer", TEXTS, LABELS), "--queries"
    unlabelled = table(tmp_path / "plain.txt", TEXTS[0], TEXTS[1:])
    answers = cli("faq", BERT, *files, unlabelled, "--method", "nearest", "--top-k", 1).lines
    assert [[one["label"] for one in answer["ranking"]] for answer in answers] == [[label] for label in LABELS]
    assert len(cli("faq", BERT, *files, unlabelled, "--json").lines[0]["answers"]) == 6

    labelled = table(tmp_path / "test.csv", "text,label", [*TEXTS[:4], "zebra"], [*LABELS[:3], "billing", "other"])
    ran = cli("faq", BERT, *files, labelled, "--method", "nearest", "--threshold", 2, "--json")
    figures = {"accuracy": 0.75, "answered": 0, "out_of_scope": 1, "turned_away": 1, "auroc": 1}
    figures["validation_accuracy"] = FaqIndex(BERT, TEXTS, LABELS, method="nearest").validation_accuracy
    assert ran.lines == [{"examples": 5, "method": "nearest", "threshold": 2, **figures}]
    assert "no support example has the labels 'other'" in ran.err

    queries = table(tmp_path / "queries.csv", "text", REQUEST["query_set"])
    answers = cli("faq", RELATION / "model", *files, queries, "--method", "network").lines
    expected = json.loads((RELATION / "response.json").read_text())["output"]
    assert [answer["score"] for answer in answers] == pytest.approx([one[0]["score"] for one in expected], abs=1e-5)


def test_the_command_lines_mistakes(cli, tmp_path):
    assert "both --support and --queries" in cli("faq", BERT, "--support", "sample:faq.csv").error
    assert "--top-k does not go with a request" in cli("faq", BERT, "request.json", "--top-k", 2).error
    for header, columns, message in [
        ("text,label", ([], []), "there are no questions in"),
        ("text,text_pair,label", (["a"], ["b"], ["c"]), "faq.csv:2: a question is one text"),
        ("text,label", (["a"], ["b"]), "no query has a label of the support set"),
    ]:
        support = table(tmp_path / "faq.csv", header, *columns)
        assert message in cli("faq", BERT, "--support", support, "--queries", "sample:faq_test.csv").error


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "sample"), [("all-MiniLM-L6-v2", "faq"), ("paraphrase-multilingual-MiniLM-L12-v2", "faq_zh")]
)
def test_the_samples_are_answered(name, sample, cli):
    files = "--support", f"sample:{sample}.csv", "--queries", f"sample:{sample}_test.csv"
    assert cli("faq", f"sentence-transformers/{name}", *files, "--json").lines[0]["accuracy"] > 0.8


def test_threads_lose_none_of_each_others_changes(index):
    def change(number):
        index.add(f"{TEXTS[0]} {number}", f"label {number}")
        if number % 2:
            index.remove(labels=f"label {number}")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(change, range(40)))
    assert set(index.labels) == {*LABELS, *(f"label {number}" for number in range(0, 40, 2))}


def test_a_stored_whitened_probe_gives_its_scores(model):
    index = FaqIndex.load(STORED.with_name("faq_v2_whitened.index"), model)
    scores = {one["label"]: one["score"] for one in index.query("my card")[0]["ranking"]}
    assert scores == pytest.approx({"shipping": 0.9571, "billing": 0.0204, "account": 0.0072}, abs=1e-3)


def test_an_index_that_has_answered_can_be_pickled(model):
    index = FaqIndex(model, TEXTS, LABELS, method="probe")
    answers = index.query(QUERIES)
    assert_same_answers(pickle.loads(pickle.dumps(index)).query(QUERIES), answers)


def test_a_whitened_probe_can_be_pickled(model):
    index = FaqIndex.load(STORED.with_name("faq_v2_whitened.index"), model)
    answers = index.query(QUERIES)
    assert_same_answers(pickle.loads(pickle.dumps(index)).query(QUERIES), answers)
