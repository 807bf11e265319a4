import pytest

import bertjax
from bertjax import DataConfig, Record
from bertjax.base import settings
from bertjax.core.data_config import Listed
from bertjax.retrieval.faq.answering import answer
from bertjax.retrieval.faq.support_sets import is_made_up
from bertjax.retrieval.faq.task import Faq
from bertjax.retrieval.faq.tuning import pseudo_labelled, recipe
from tests.support.helpers import REFERENCE, ROOT

TEXTS, LABELS = ["my card", "where is the card", "a refund", "how do i refund"], [1, 1, "money", "money"]


@pytest.fixture(scope="module")
def model():
    return bertjax.load(REFERENCE / "hf-safetensors/model")


def test_too_few_examples_are_named_once(model, capsys):
    index = bertjax.FaqIndex(model, TEXTS[1:3], LABELS[1:3])
    assert all(index.query("what is a password")[0]["label"] for _ in range(2))
    assert capsys.readouterr().err.count("too few to set a threshold by, so every question gets an answer") == 1


def test_the_threshold_and_the_out_of_scope_questions_can_come_later(model, tmp_path):
    index, outside = bertjax.FaqIndex(model, TEXTS, LABELS), ["what is a password", "can i"]
    before = index.threshold
    index.add_out_of_scope(outside)
    chosen = bertjax.FaqIndex(model, TEXTS, LABELS, out_of_scope=outside).threshold
    assert before != index.threshold == pytest.approx(chosen, abs=1e-5)
    index.threshold = 2
    index.save(tmp_path / "index")
    index = bertjax.FaqIndex.load(tmp_path / "index", model)
    assert index.query("my card")[0]["label"] is None
    index.threshold = None
    assert index.threshold == pytest.approx(chosen, abs=1e-5)
    assert index.examples == list(zip(TEXTS, LABELS, strict=True))
    with pytest.raises(bertjax.BertjaxError, match="threshold must be a number"):
        index.threshold = "high"


@pytest.mark.slow
def test_tuning_gives_a_new_index_whose_labels_lie_further_apart(model):
    def margin(index):
        best, other = index.query("my card")[0]["ranking"]
        return best["score"] - other["score"]

    index = bertjax.FaqIndex(model, TEXTS, LABELS, method="prototype", out_of_scope=["can i"])
    tuned = index.tune({"train.learning_rate": 1e-2})
    assert margin(tuned) > margin(index) + 0.01
    assert (tuned.examples, index.model) == (index.examples, model)
    assert tuned.threshold is not None and len(tuned.model.task.tuning_record.outcomes) == len(TEXTS)


def test_the_call_and_the_shipped_config_have_one_recipe():
    shipped = settings.dotted(settings.parse_toml((ROOT / "configs/faq.toml").read_text()))
    assert {key: x for key, x in shipped.items() if not key.startswith(("model", "output", "data."))} == recipe(384)
    assert [recipe(width)["train.learning_rate"] for width in (128, 768)] == [3e-4, 1.5e-4]


def test_self_training_takes_the_surer_half_of_each_labels_new_questions(capsys):
    def answer(label, runner_up):
        return {"label": label, "score": 0.8, "ranking": [{"score": 0.8}, {"score": runner_up}]}

    answers = {f"card {n}": answer(1.0, n / 200) for n in range(100)}
    answers |= {"sure": answer("money", 0.1), "unsure": answer("money", 0.7)}
    answers |= {"known": answer("money", 0), "off topic": answer(None, 0)}
    *cards, money = pseudo_labelled(list(answers), list(answers.values()), {"known"})
    assert money == ("sure", "money")
    assert (len(set(cards)), cards[0], cards[-1]) == (20, ("card 0", "1"), ("card 49", "1"))
    assert "takes 21 of the 104 unlabelled" in capsys.readouterr().err


def test_unlabelled_questions_are_tuned_on_but_do_not_become_examples(model, monkeypatch):
    seen = []
    monkeypatch.setattr("bertjax.retrieval.faq.tuning.train", lambda run, _: seen.extend(run["data.train"]) or model)
    index = bertjax.FaqIndex(model, TEXTS, LABELS, threshold=-1)
    assert index.tune(unlabelled=["where is my card", TEXTS[0]]).examples == index.examples
    assert seen[1].items == [("where is my card", str(index.query("where is my card")[0]["label"]))]
    records = Faq().examples(seen, DataConfig())
    assert list(map(is_made_up, records)) == [False] * len(TEXTS) + [True]


def test_labels_that_differ_only_in_case_or_spacing_are_one(model, capsys):
    labels = ["lost card", "Lost  card", "lost card", "money"]
    index = bertjax.FaqIndex(model, TEXTS, labels, method="nearest")
    index.add("i want money", "MONEY ")
    assert index.labels == ("lost card", "money") and "'Lost  card' and 'lost card'" in capsys.readouterr().err
    index.remove(labels="Money")
    assert index.labels == ("lost card",)

    records = Faq().examples([Listed(list(zip(TEXTS, labels, strict=True)), labelled=True)], DataConfig())
    assert {record.label for record in records} == {"lost card", "money"}
    assert answer(model, records, [Record(TEXTS[3], "Money", "")], method="nearest")[1]["accuracy"] == 1
    request = {"query_set": ["my card"], "query_label": ["MONEY"]}
    request["support_set"] = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    inputs = bertjax.FaqPreprocessor(model)(request)
    assert inputs.label_names == ("lost card", "money") and inputs["labels"].tolist() == [1]


@pytest.mark.parametrize("method", ["nearest", "network"])
def test_the_answer_to_a_question_that_was_cut_says_so(model, method):
    support = [Record(text, str(label), "") for text, label in zip(TEXTS, LABELS, strict=True)]
    answers, _ = answer(model, support, [Record(text, None, "") for text in ("my card", "card " * 99)], method=method)
    assert [one.get("truncated") for one in answers] == [None, True]
