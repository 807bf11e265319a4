import csv
import dataclasses
import json

import numpy as np
import pytest
from pyarrow import parquet
from scipy.special import expit, softmax

import bertjax
from bertjax import Head
from bertjax.core.schema import POOLER
from bertjax.inference import answer_files
from bertjax.tasks.classify import Classify
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.regress import Regress
from tests.support.helpers import REFERENCE, TINY, TOKENIZER, WORDS, random_params

LABELS = "contradiction", "neutral", "entailment"
TEXTS = ["where is my card", "a refund", "what is the password"]
CONFIG = dataclasses.replace(TINY, vocab_size=TOKENIZER.vocab_size)
MODEL = bertjax.Model(CONFIG, random_params(CONFIG, (POOLER, Head("classifier", 3))), TOKENIZER, Classify(LABELS))


def logits(texts):
    return np.asarray(MODEL(**MODEL.tokenize(texts)).logits)


def scores_in(answers, labels=LABELS):
    return [[{x["label"]: x["score"] for x in one["ranking"]}[label] for label in labels] for one in answers]


@pytest.fixture
def folder(tmp_path):
    MODEL.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(("kind", "function"), [(Classify, lambda x: softmax(x, -1)), (Multilabel, expit)])
def test_the_ranking_has_every_labels_probability_best_first(kind, function):
    model = dataclasses.replace(MODEL, task=kind(labels=LABELS))
    everything = model.predict(TEXTS, top_k=0)
    np.testing.assert_allclose(scores_in(everything), function(logits(TEXTS)), atol=1e-5)
    for whole, two in zip(everything, model.predict(TEXTS, top_k=2), strict=True):
        assert two["ranking"] == sorted(whole["ranking"], key=lambda one: -one["score"])[:2]


def test_top_k_counts_a_masks_tokens_and_is_refused_where_nothing_is_ranked():
    model = bertjax.load(REFERENCE / "hf-safetensors/model")
    (usual,), (more,) = (model.predict(["my [MASK]"], top_k=k)[0]["masks"] for k in (None, 0))
    assert [one["id"] for one in more[:5]] == [one["id"] for one in usual]
    assert sum(one["score"] for one in more) == pytest.approx(1, abs=1e-5)
    with pytest.raises(bertjax.BertjaxError, match="top_k must be"):
        MODEL.predict(TEXTS, top_k=-1)
    with pytest.raises(bertjax.BertjaxError, match="a model for regress"):
        Regress().with_top_k(1)


@pytest.mark.parametrize("kind", [Classify, Multilabel])
def test_windows_read_all_of_a_long_text(kind):
    words = np.random.default_rng(0).choice(WORDS, 20).tolist()
    model = dataclasses.replace(MODEL, task=kind(labels=LABELS, windows=True))
    found = scores_in(model.predict(["a refund", " ".join(words)], top_k=0, max_length=12))
    own = logits(["a refund", *(" ".join(words[start : start + 10]) for start in (0, 5, 10))])
    scores = softmax(own, -1) if kind is Classify else expit(own)
    np.testing.assert_allclose(found, [scores[0], (np.mean if kind is Classify else np.max)(scores[1:], 0)], atol=1e-5)


def test_zero_shot_compares_the_entailment_of_each_labels_hypothesis(cli, folder, tmp_path):
    names = ["card", "refund"]
    own = logits([(text, f"my {name}") for text in TEXTS for name in names]).reshape(3, 2, 3)
    answers = MODEL.zero_shot(TEXTS, names, template="my {}")
    np.testing.assert_allclose(scores_in(answers, names), softmax(own[..., 2], -1), atol=1e-5)
    apart = MODEL.zero_shot(TEXTS, names, template="my {}", multi_label=True)
    np.testing.assert_allclose(scores_in(apart, names), softmax(own[..., [0, 2]], -1)[..., 1], atol=1e-5)
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    ran = cli(
        "predict", folder, tmp_path / "in.txt", "--zero-shot", "card", "--zero-shot", "refund", "--template", "my {}"
    )
    np.testing.assert_allclose(scores_in(ran.lines, names), scores_in(answers, names), atol=1e-5)
    with pytest.raises(bertjax.BertjaxError, match="needs an NLI model"):
        dataclasses.replace(MODEL, task=Classify(tuple("abc"))).zero_shot(TEXTS, names)
    with pytest.raises(bertjax.BertjaxError, match="must be a list"):
        MODEL.zero_shot(TEXTS, "card")


def test_kept_cells_stay_beside_their_answers_past_bad_rows(cli, folder, tmp_path):
    rows = [{"id": 1, "text": TEXTS[0], "label": "x"}, {"id": 2, "text": [1]}, {"id": 3, "text": TEXTS[1]}]
    (file := tmp_path / "in.jsonl").write_text("\n".join([*map(json.dumps, rows), "{"]))
    arguments = "predict", folder, file, "data.skip_bad_rows=true", "--keep", "id", "--keep", "label"
    lines = cli(*arguments).lines
    assert [(one["id"], one["input_label"], "error" in one) for one in lines] == [
        *((1, "x", False), (2, None, True), (3, None, False), (None, None, True))
    ]
    assert lines[2]["score"] == pytest.approx(MODEL.predict([TEXTS[1]])[0]["score"], abs=1e-5)
    assert cli(*arguments, "-o", tmp_path / "out.parquet").out == ""
    table = parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert table == [dict.fromkeys(table[0]) | one for one in lines]
    assert "no column 'nr' among 'id'" in cli(*arguments, "--keep", "nr", "-o", tmp_path / "no.csv").error
    assert not (tmp_path / "no.csv").exists()
    assert "is the input" in cli(*arguments, "-o", file).error
    assert "must end in" in cli(*arguments, "-o", tmp_path / "out.xls").error


def test_no_text_becomes_a_formula(tmp_path):
    texts = ["=1+1", "+a", "-2+3", "@x", "\t=1", " =1", "\uff1d1"]
    answers = [{"=name": text, "score": -0.5, "ranking": [{"a": "é"}]} for text in [*texts, "-5", "a;=1", "a\n=1"]]
    answer_files.write(answers, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "score", "ranking"]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in texts), "-5", "a;=1", "a\n=1"]
    assert rows[0][1:] == ["-0.5", '[{"a": "é"}]']
    assert b'"a;=1"' in (tmp_path / "out.csv").read_bytes()


def test_a_column_that_comes_late_is_in_the_table(tmp_path):
    answers = [{"labels": []}] * 5000 + [{"labels": ["a"], "error": "late"}]
    answer_files.write(answers, tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist()[-2:] == [{"labels": [], "error": None}, answers[-1]]
    with pytest.raises(bertjax.BertjaxError, match="one type a column"):
        answer_files.write([{"id": 1}, {"id": "a"}], tmp_path / "out.parquet")
