import dataclasses

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

import bertjax
from bertjax import DataConfig, Head, Record
from bertjax.core.data_config import Listed
from bertjax.core.schema import POOLER
from bertjax.tasks.choice import Choice
from bertjax.tasks.classify import Classify
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.regress import Regress
from bertjax.tasks.zero_shot import ZeroShot
from tests.inference.test_answers import CONFIG, LABELS, MODEL, logits, scores_in
from tests.support.helpers import TOKENIZER, WORDS, featurizer, random_params

LONG_WORDS = np.random.default_rng(0).choice(WORDS, 20).tolist()
LONG = " ".join(LONG_WORDS)
WINDOWS = [" ".join(LONG_WORDS[start : start + 10]) for start in (0, 5, 10)]
SHORT = dataclasses.replace(MODEL, max_length=12)


def test_a_single_text_is_read_whole_and_a_cut_pair_says_so(capsys):
    inputs = [LONG, "a refund", (LONG, "my card"), LONG]
    answers = SHORT.predict(inputs, top_k=0)
    own = softmax(logits([*WINDOWS, "a refund", (" ".join(LONG_WORDS[:7]), "my card")]), -1)
    np.testing.assert_allclose(scores_in(answers), [own[:3].mean(0), own[3], own[4], own[:3].mean(0)], atol=1e-5)
    assert [answer.get("truncated") for answer in answers] == [None, None, True, None]
    assert "1 texts were cut" in capsys.readouterr().err


def test_every_task_of_one_text_merges_its_windows():
    own = logits(WINDOWS)
    [answer] = dataclasses.replace(SHORT, task=Regress(LABELS)).predict([LONG])
    np.testing.assert_allclose(answer["scores"], own.mean(0), atol=1e-5)
    answers = dataclasses.replace(SHORT, task=Multilabel(labels=LABELS)).predict([LONG], top_k=0)
    np.testing.assert_allclose(scores_in(answers), [expit(own).max(0)], atol=1e-5)


def test_a_long_text_counts_once_in_the_scores():
    own = log_softmax(logits([*WINDOWS, "a refund"]), -1)
    best = np.exp(own[:3]).mean(0).argmax()
    rows = [(LONG, LABELS[best]), ("a refund", LABELS[own[3].argmin()])]
    scores = SHORT.evaluate(rows)
    assert (scores["examples"], scores["accuracy"]) == (2, 0.5)
    assert scores["loss"] == pytest.approx(-(own[:3, best].mean() + own[3].min()) / 2, abs=1e-5)
    cut = SHORT.evaluate(rows, {"data.long_texts": "cut"})
    assert cut["loss"] == pytest.approx(-(own[0, best] + own[3].min()) / 2, abs=1e-5)


@pytest.mark.parametrize("windows", [False, True])
def test_cutting_is_asked_for_and_remembered(tmp_path, windows):
    dataclasses.replace(SHORT, task=Classify(LABELS, windows=windows)).save(tmp_path / "model")
    bertjax.load(tmp_path / "model", {"data.long_texts": "cut"}).save(tmp_path / "cut")
    [answer] = bertjax.load(tmp_path / "cut").predict([LONG], top_k=0)
    assert answer["truncated"]
    np.testing.assert_allclose(scores_in([answer]), softmax(logits(WINDOWS[:1]), -1), atol=1e-5)
    assert "truncated" not in bertjax.load(tmp_path / "cut", {"data.long_texts": "windows"}).predict([LONG])[0]


def test_evaluation_data_has_the_fingerprint_that_stored_runs_know():
    task = Classify(LABELS)
    records = [Record(LONG, "neutral", ""), Record("my card", "entailment", "")]
    whole = task.with_targets(task.featurize(records, SHORT.featurizer()))
    cut = task.with_targets(task.featurize(records, featurizer(12)))
    assert (len(whole), len(cut), whole.fingerprint()) == (4, 2, cut.fingerprint())


def test_zero_shot_cuts_the_text_and_never_the_label():
    label = "how do i my card refund"
    task = ZeroShot.on(MODEL.task, [label], "{}", multi_label=False, top_k=0)
    data = task.featurize([Record(LONG, None, "")], featurizer(12))
    assert data.token_ids.tolist() == TOKENIZER.encode(" ".join(LONG_WORDS[:3]), label).ids
    assert SHORT.zero_shot([LONG], [label], template="{}")[0]["truncated"]
    with pytest.raises(bertjax.BertjaxError, match="takes 9 tokens, and a pair has 9; shorten"):
        SHORT.zero_shot(["a"], [label], template="the a is {}")


def test_an_example_is_counted_once_however_many_of_its_texts_were_cut():
    rows = [{"context": context, "options": ["a", "the", "my"]} for context in (LONG, "a card")]
    records = list(Choice().read([Listed(rows)], DataConfig(), labelled=False))
    data = Choice().featurize(records, featurizer(12))
    assert (data.summary()["truncated"], data.was_cut.tolist()) == (1, [True, False])


def test_rerank_keeps_all_for_0_and_marks_cut_passages():
    params = random_params(CONFIG, (POOLER, Head("classifier", 1)))
    model = dataclasses.replace(SHORT, params=params, task=Regress())
    hits = model.rerank("my card", ["a refund", LONG], top_k=0)
    assert {hit["index"]: hit.get("truncated") for hit in hits} == {0: None, 1: True}
    assert model.rerank("my card", ["a refund", LONG], top_k=1) == hits[:1]


def test_a_long_query_is_tokenized_once(monkeypatch):
    seen = []
    kept_ends, count = TOKENIZER._kept_ends, TOKENIZER._count
    monkeypatch.setattr(TOKENIZER, "_kept_ends", lambda texts, room: seen.extend(texts) or kept_ends(texts, room))
    monkeypatch.setattr(TOKENIZER, "_count", lambda text: seen.append(text) or count(text))
    query = LONG * 9
    TOKENIZER.encode_batch([(query, f"{LONG} {word}") for word in WORDS], 12)
    assert seen.count(query) == 2  # for its start, and for its length


def test_a_cross_encoders_prompt_is_in_every_window():
    pooling = dataclasses.replace(MODEL.pooling, prompt="my card ", is_cross_encoder=True)
    own = dataclasses.replace(featurizer(14), pooling=pooling, long_texts="windows")
    data = MODEL.task.featurize([Record(LONG, None, "")], own)
    assert data.token_ids.tolist() == [token for text in WINDOWS for token in TOKENIZER.encode(f"my card {text}").ids]
