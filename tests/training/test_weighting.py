import numpy as np
import optax
import pytest
from scipy.special import log_expit, log_softmax

import bertjax
from bertjax import Outputs
from bertjax.core.run_config import read_run_config
from bertjax.tasks.classify import Classify
from bertjax.tasks.multilabel import Multilabel
from tests.support.helpers import featurizer, logged

LOGITS = np.float32([[1, -1], [0.5, 2], [-2, 0], [3, 1]])


def losses(task, labels, **keys):
    run = read_run_config({"data.train": [{"text": "my card", "label": label} for label in labels], "train": keys})
    data = task.dataset(run.data.train, run, featurizer())
    outputs = Outputs(None, logits=LOGITS[:, None])
    return np.asarray(task.weighted(run.train, data).losses(outputs, data.as_batch(8, slots=1), {})["label"])[:, 0]


@pytest.mark.parametrize("weights", ["balanced", [1, 3], [10, 30]])
def test_weights_are_scaled_so_that_the_mean_example_weighs_one(weights):
    plain = -log_softmax(LOGITS, 1)[range(4), [0, 0, 0, 1]]
    found = losses(Classify(("a", "b")), "aaab", class_weights=weights)
    np.testing.assert_allclose(found, plain * [2 / 3, 2 / 3, 2 / 3, 2], rtol=1e-5)


def test_smoothing_is_optaxs():
    expected = optax.softmax_cross_entropy(LOGITS, optax.smooth_labels(np.eye(2)[[0, 0, 0, 1]], 0.2))
    np.testing.assert_allclose(losses(Classify(("a", "b")), "aaab", label_smoothing=0.2), expected, rtol=1e-5)


def test_a_labels_positives_weigh_as_much_as_its_negatives():
    found = losses(Multilabel(labels=("a", "b")), [["a", "b"], ["b"], [], []], class_weights="balanced")
    has = np.array([[1, 1], [0, 1], [0, 0], [0, 0]])
    expected = -([3, 1] * has * log_expit(LOGITS) + (1 - has) * log_expit(-LOGITS)).mean(1)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.slow
def test_the_weights_reach_the_step(classify, tmp_path):
    for name, weights in ("plain", []), ("weighted", [1, 1, 50]):
        bertjax.train(classify, {"train.class_weights": weights, "train.steps": 1, "output": tmp_path / name})
    assert abs(logged(tmp_path / "plain")[0]["loss"] - logged(tmp_path / "weighted")[0]["loss"]) > 0.01
    with pytest.raises(bertjax.BertjaxError, match="give one for each of 'card', 'password', 'refund'"):
        bertjax.train(classify, {"train.class_weights": [1, 2]})
