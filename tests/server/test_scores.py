"""Every route gives the model's own scores."""

import dataclasses

import numpy as np
import pytest
from scipy.special import expit

from bertjax.server import tei
from bertjax.server.limits import Refusal
from bertjax.server.service import Service
from bertjax.tasks.classify import Classify
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.regress import Regress
from bertjax.tasks.rerank import Rerank
from tests.server.conftest import answered, model_for
from tests.server.test_protocols import TEXTS, assert_close

LONG = "card " * 40 + "refund " * 40


@pytest.mark.parametrize(
    ("task", "function"),
    [
        (Regress(), float),
        (Regress(is_logit=True), expit),
        (Regress(is_logit=True, activation="none"), float),
        (Regress(is_logit=True, activation="sigmoid"), expit),
        (Regress(activation="tanh"), np.tanh),
        (Rerank(), expit),
    ],
)
def test_one_output_gets_its_own_activation_once(task, function):
    service, pair = Service(model := model_for(task), "tiny"), ["my card", "a refund"]
    logit = float(model(**model.tokenize([tuple(pair)])).logits[0, 0])
    for is_raw, expected in (None, function(logit)), (True, logit):
        [predicted] = answered(service, "/predict", inputs=pair, raw_scores=is_raw)
        [ranked] = answered(service, "/rerank", query=pair[0], texts=pair[1:], raw_scores=is_raw)
        assert_close([predicted["score"], ranked["score"]], [expected, expected])


@pytest.mark.parametrize(("is_logit", "function"), [(True, expit), (False, float)])
def test_a_request_for_scores_that_are_not_raw_gets_a_probability_only_from_a_logit(is_logit, function):
    service = Service(model := model_for(Regress(is_logit=is_logit, activation="none")), "tiny")
    expected = function(model.rerank("my card", ["a"])[0]["score"])
    [teis] = answered(service, "/rerank", query="my card", texts=["a"], raw_scores=False)
    [coheres] = answered(service, "/v2/rerank", query="my card", documents=["a"])["results"]
    assert_close([teis["score"], coheres["relevance_score"]], [expected, expected])


@pytest.mark.parametrize("task", [Classify(("a", "b", "c")), Multilabel(labels=("a", "b", "c")), Regress()])
def test_a_long_text_is_read_whole_unless_a_cut_is_asked_for(task):
    service = Service(model := model_for(task), "tiny")
    cutting = dataclasses.replace(model, data_keys={"long_texts": "cut"})

    def best_scores(model):
        answers = model.predict([LONG, "a"], top_k=None if task.name == "regress" else 1)
        return [answer.get("ranking", [answer])[0]["score"] for answer in answers]

    def served(service, **fields):
        firsts = [labels[0] for labels in answered(service, "/predict", inputs=[[LONG], ["a"]], **fields)]
        return [[one["score"] for one in firsts], [one.get("truncated") for one in firsts]]

    assert best_scores(model) != pytest.approx(best_scores(cutting), abs=1e-4)
    assert_close(served(service), [best_scores(model), [None, None]])
    assert_close(served(service, truncate=True), [best_scores(cutting), [True, None]])
    assert_close(served(Service(cutting, "tiny")), [best_scores(cutting), [True, None]])
    inputs = [LONG, (LONG, "a")]
    assert_close(answered(service, "/v1/predict", inputs=inputs), model.predict(inputs))
    with pytest.raises(Refusal, match="set truncate"):
        answered(service, "/predict", inputs=[LONG, "a"], truncate=False)


@pytest.mark.parametrize(
    ("similarity", "score"), [("dot", np.dot), ("euclidean", lambda one, other: -np.linalg.norm(one - other))]
)
def test_a_models_own_similarity_is_used_and_its_vectors_keep_their_lengths(similarity, score):
    model = model_for()
    model = dataclasses.replace(model, pooling=dataclasses.replace(model.pooling, similarity=similarity))
    service, vectors = Service(model, "tiny"), model.embed(TEXTS)
    found = answered(service, "/similarity", inputs={"source_sentence": TEXTS[0], "sentences": TEXTS[1:]})
    assert found == pytest.approx([score(vectors[0], other) for other in vectors[1:]], rel=1e-4)
    assert_close(answered(service, "/embed", inputs=TEXTS), vectors.tolist())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_info_names_the_dtype_that_it_computes_in(dtype):
    model = model_for()
    model = dataclasses.replace(model, compute=dataclasses.replace(model.compute, dtype=dtype))
    assert tei.info(Service(model, "tiny"), 1, 1)["model_dtype"] == dtype


def test_no_reply_names_the_models_folder(tmp_path, monkeypatch):
    (tmp_path / "ada/intents").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    model = model_for()
    for source in f"{tmp_path}/ada/intents/", "ada/intents", "../x/intents", "~/intents", "gs://bucket/ada/intents":
        assert tei.info(Service(model, source), 1, 1)["model_id"] == "intents"
    assert Service(model, "org/intents").name == "org/intents"
