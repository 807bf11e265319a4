"""What a run takes from its checkpoint, and leaves in its model. Nothing here trains."""

import dataclasses
import io
import pickle
import sys
from typing import Any, NamedTuple

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core import registry
from bertjax.core.run_config import read_run_config
from bertjax.retrieval.faq.task import Faq
from bertjax.tasks.classify import Classify
from bertjax.tasks.regress import Regress
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start
from tests.support.helpers import REFERENCE, assert_trees_close

CLASSIFIER, MASKED_LM = REFERENCE / "hf-sharded-bf16/model", REFERENCE / "hf-safetensors/model"
PAIRS = [("my card", "a card", 1), ("my card", "a refund", 0), ("late", "my password", 0)]


def setup_of(task, model, examples=PAIRS, **keys):
    return read_start(read_run_config({"task": task, "model": model, "data.train": examples, **keys}))


def untrained(setup):
    return setup.model(setup.initial_params())


def narrowed(task, folder):
    model = bertjax.load(CLASSIFIER)
    head = {name: x[..., : len(task.labels)] for name, x in model.params["heads"]["classifier"].items()}
    params = model.params | {"heads": model.params["heads"] | {"classifier": head}}
    dataclasses.replace(model, params=params, task=task).save(folder)
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return narrowed(Regress(("LABEL_0",)), tmp_path_factory.mktemp("reranker"))


def test_rerank_keeps_a_trained_head_and_scores_by_binary_cross_entropy(reranker, tmp_path):
    model, texts = untrained(setup_of("rerank", reranker)), [pair[:2] for pair in PAIRS]
    assert_trees_close(model.params, bertjax.load(reranker).params)
    logits = np.array([answer["score"] for answer in model.predict(texts)])
    scores = model.evaluate(PAIRS)
    assert scores["loss"] == pytest.approx(np.log1p(np.exp(logits * [-1, 1, 1])).mean(), abs=1e-5)
    assert scores["accuracy"] == ((logits > 0) == [True, False, False]).mean()
    with pytest.raises(BertjaxError, match="the label 3 is not from 0 to 1"):
        model.evaluate([("a", "b", 3)])
    with pytest.raises(BertjaxError, match="a query and a passage"):
        model.predict(["alone"])
    model.save(tmp_path / "native")
    bertjax.convert(tmp_path / "native", tmp_path / "hf", to="hf")
    assert bertjax.load(tmp_path / "hf", {"task": "rerank"}).predict(texts) == model.predict(texts)


def test_rerank_folds_two_classes_into_their_log_odds(tmp_path):
    before = bertjax.load(narrowed(Classify(("no", "yes")), tmp_path)).params["heads"]["classifier"]
    after = setup_of("rerank", tmp_path).initial_params()["heads"]["classifier"]
    assert_trees_close(after, {name: x[..., 1:] - x[..., :1] for name, x in before.items()})


@pytest.mark.parametrize(
    ("task", "label", "is_named"),
    [("classify", 0, True), ("regress", 0, True), ("regress", 4, False), ("rerank", 0, False)],
)
def test_other_tasks_say_that_they_would_spoil_a_reranker(reranker, capsys, task, label, is_named):
    read_train_data(setup_of(task, reranker, [*PAIRS, ("a", "b", label)]))
    assert ("use task=rerank" in capsys.readouterr().err) == is_named


def test_rerank_takes_passages_by_position(reranker):
    class Shuffled(list):
        """As a pandas Series, whose subscripts are labels."""

        def __getitem__(self, label):
            return super().__getitem__(-1 - label)

    model, passages = bertjax.load(reranker), ["a card", "a refund", "my password"]
    expected = model.rerank("my card", passages)
    assert model.rerank("my card", Shuffled(passages)) == model.rerank("my card", iter(passages)) == expected


def test_a_model_that_has_predicted_can_be_pickled():
    model = bertjax.load(CLASSIFIER)
    answers = model.predict(["my card"])
    assert pickle.loads(pickle.dumps(model)).predict(["my card"]) == answers


def test_evaluate_honours_tokenizer_keys_and_names_those_it_ignores(capsys):
    model, examples = bertjax.load(CLASSIFIER), [("MY CARD", "positive"), ("my card", "negative")]
    for lowercase in True, False:
        keys = {"tokenizer.lowercase": lowercase}
        assert model.evaluate(examples, keys) == bertjax.load(CLASSIFIER, keys).evaluate(examples)
    assert model.evaluate(examples) == bertjax.load(CLASSIFIER).evaluate(examples)
    assert "use" not in capsys.readouterr().err
    model.evaluate(examples, {"span.max_answer": 3})
    assert "does not use span.max_answer" in capsys.readouterr().err
    with pytest.raises(bertjax.BertjaxError, match=r"changes the model itself, so give it to bertjax\.load"):
        model.evaluate(examples, {"architecture.activation": "relu"})
    bertjax.load(CLASSIFIER, {"data.text": "body", "train.epochs": 2})
    assert capsys.readouterr().err.count(
        "uses train.epochs\nnotice: loading a model for classify does not use data.text"
    )


def test_a_key_set_to_its_default_wins_over_the_checkpoint():
    previous = Faq(query_set="questions")
    assert Faq._settled(read_run_config(), previous, 9).query_set == "questions"
    assert Faq._settled(read_run_config({"faq.query_set": Faq.query_set}), previous, 9).query_set == Faq.query_set


def test_a_frozen_embedder_is_refused():
    with pytest.raises(BertjaxError, match="freeze_encoder leaves nothing to train"):
        setup_of("embed", MASKED_LM, **{"train.freeze_encoder": True})


def test_a_row_length_is_no_limit_for_fine_tuning(tmp_path):
    untrained(setup_of("pretrain", MASKED_LM, **{"data.max_length": 8})).save(tmp_path)
    assert setup_of("classify", tmp_path).featurizer.max_length == 12
    assert setup_of("pretrain", tmp_path).featurizer.max_length == 8


@pytest.mark.parametrize(("header", "text", "label"), [("text,why,body\n", "body", "why"), ("", 3, 2)])
def test_a_model_remembers_its_columns(cli, tmp_path, monkeypatch, header, text, label):
    rows = [("where is my card", "neutral"), ("a refund is late", "negative")]
    files = {
        "own.csv": header + "".join(f"the same in each row,{label},{text}\n" for text, label in rows),
        "usual.csv": "text,label,note\n" + "".join(f"{text},{label},x\n" for text, label in rows),
        "plain.txt": "".join(f"{text}\n" for text, _ in rows),
    }
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    untrained(setup_of("classify", CLASSIFIER, "own.csv", **{"data.text": text, "data.label": label})).save("model")
    model = bertjax.load("model")
    expected = model.predict(text for text, _ in rows)
    assert [cli("predict", "model", name).lines for name in files] == [expected] * 3
    assert model.evaluate("own.csv") == model.evaluate("usual.csv") == model.evaluate(rows)
    assert cli("predict", "model", "own.csv", "data.text=1").lines != expected
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(files["own.csv" if header else "plain.txt"].encode()))
    )
    assert cli("predict", "model", "-").lines == expected


class Range(NamedTuple):
    low: int
    high: int


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float = 1.0


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (tuple[tuple[str, int], ...], (("a", 1), ("b", 2))),
        (tuple[str, tuple[float, ...]], ("a", (0.5,))),
        (tuple, (("a", ("b",)), 1)),
        (int | str | None, "3"),
        (Any, (1, (None,))),
        (Range, Range(1, 2)),
        (Scale, Scale(2.0)),
        (tuple[Scale, ...], (Scale(2.0),)),
        (dict[str, list[int]], {"a": [1]}),
        (frozenset[str], frozenset("a")),
        (int, "three"),
    ],
    ids=str,
)
def test_a_users_fields_come_back_or_are_refused_before_training(tmp_path, monkeypatch, hint, value):
    own = [("extra", hint, dataclasses.field(default_factory=lambda: value, hash=False))]
    kind = dataclasses.make_dataclass("Own", own, bases=(Regress,), namespace={"name": "own"}, frozen=True)
    monkeypatch.setitem(registry.TASKS, "own", kind)
    if hint in (frozenset[str], int):
        with pytest.raises(BertjaxError, match="cannot be saved with a model"):
            setup_of("own", MASKED_LM)
    else:
        untrained(setup_of("own", MASKED_LM)).save(tmp_path)
        assert bertjax.load(tmp_path).task.extra == value
