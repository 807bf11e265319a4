import json
from pathlib import Path

import numpy as np
import pytest

import bertjax
from bertjax.tasks import metrics, thresholds
from tests.support.helpers import ROOT, TOPICS, WORDS, results


@pytest.mark.parametrize("seed", range(5))
def test_no_other_threshold_gives_a_label_a_better_f1(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(1, 12, (60, 1)) / 12
    actual = rng.random(scores.shape) < scores**2
    best = max(metrics.multilabel(scores >= cut, actual)["f1"] for cut in np.unique(scores))
    assert metrics.multilabel(scores >= thresholds.tuned(scores, actual, 0.5), actual)["f1"] == best


def test_no_example_has_a_say_in_its_own_prediction():
    rng = np.random.default_rng(0)
    scores, actual = rng.random((40, 30)), rng.random((40, 30)) < 0.4
    changed = np.vstack([~actual[:1], actual[1:]])
    assert (thresholds.cross_validated(scores, actual, 0.5) == thresholds.cross_validated(scores, changed, 0.5))[
        0
    ].all()


@pytest.mark.slow
def test_tuned_thresholds_are_saved_and_used(classify, capsys):
    rng = np.random.default_rng(0)
    examples = [
        {"text": " ".join([*rng.choice(WORDS, 4), TOPICS[at % 2]]), "labels": [TOPICS[at % 2]]} for at in range(40)
    ]
    examples[0]["labels"].append("rare")
    keys = {"task": "multilabel", "data.train": examples, "data.eval": examples, "multilabel.tune_thresholds": True}
    bertjax.train(classify, keys | {"multilabel.windows": True, "multilabel.threshold": 0.99})
    assert "'rare' have fewer than 5" in capsys.readouterr().err
    folder, scores = Path(classify["output"], "model"), results(classify["output"])["eval"]
    model = bertjax.load(folder)
    assert json.loads((folder / "bertjax.json").read_text())["version"] == 3
    assert model.task.thresholds[model.labels.index("rare")] == 0.99
    assert scores["f1"] == 0 < scores["tuned_f1"]
    assert model.evaluate(examples)["f1"] > 0.6
    assert model.evaluate(examples, {"multilabel.threshold": 0.99})["f1"] == 0
    with pytest.raises(bertjax.BertjaxError, match="needs held-out examples"):
        bertjax.train(classify, keys | {"data.eval": []})


def test_a_stored_model_keeps_its_thresholds_and_provenance():
    model = bertjax.load(ROOT / "tests/stored/model_v2_thresholds")
    assert (model.task.thresholds, model.task.windows) == ((0, 1), True)
    assert model.predict(["my card"])[0]["labels"] == ["a"]
    assert model.provenance["settings"]["train.steps"] == 1
