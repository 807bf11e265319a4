import numpy as np
import pytest

import bertjax
from bertjax.core.run_config import read_run_config
from bertjax.core.task import Grid
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start
from tests.support.helpers import ROOT, public_data

pytestmark = pytest.mark.hub


def test_bert_base_fills_a_mask():
    [answer] = bertjax.load("google-bert/bert-base-uncased").predict(["The capital of France is [MASK]."])
    assert answer["masks"][0][0]["token"] == "paris"


def test_batches_of_banking77_are_mostly_real_tokens():
    run = read_run_config(ROOT / "configs/banking77.toml", {"data.train": public_data("banking77/train.csv")})
    data = read_train_data(read_start(run))
    for grid in Grid(), Grid(length_multiple=128):
        ids = [batch.sequence_ids for batch in map(data.stream(0, 32, 313, grid), range(313))]
        assert (np.concatenate(ids) > 0).mean() >= 0.75 and len({one.shape for one in ids}) <= 3


@pytest.mark.parametrize(
    ("name", "file", "metric", "score"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "glue-sst2/dev.tsv", "accuracy", 0.9106),
        ("sentence-transformers/all-MiniLM-L6-v2", "glue-stsb/dev.tsv", "spearman", 0.8673),
    ],
)
def test_published_scores(name, file, metric, score):
    path = public_data(file)
    assert bertjax.load(name).evaluate(path)[metric] == pytest.approx(score, abs=0.002)


def test_an_answer_deep_in_a_long_context():
    context = "Nothing of note happened that week. " * 120 + "The  bridge was opened by Zoë Müller in 1931."
    model = bertjax.load("distilbert/distilbert-base-cased-distilled-squad")
    [answer] = model.predict([("Who opened the bridge?", context)], max_length=384)
    assert answer["answer"] == context[answer["start"] : answer["end"]] == "Zoë Müller"
