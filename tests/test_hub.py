import numpy as np
import pytest

import bertjax
from bertjax.api.setup import Setup
from bertjax.core.run_config import read_run_config
from bertjax.core.task import Grid
from tests.helpers import ROOT, public_data, results

pytestmark = pytest.mark.hub


def test_the_quickstart_reaches_its_accuracy(tmp_path):
    model = bertjax.train(ROOT / "configs/quickstart.toml", {"output": tmp_path})
    evaluation = results(tmp_path)["eval"]
    assert evaluation["examples"] >= 100 and evaluation["accuracy"] >= 0.8
    assert model.predict(["Where is my parcel? It should be here by now."])[0]["label"] == "delivery"


def test_bert_base_fills_a_mask():
    [answer] = bertjax.load("google-bert/bert-base-uncased").predict(["The capital of France is [MASK]."])
    assert answer["masks"][0][0]["token"] == "paris"


def test_batches_of_banking77_are_mostly_real_tokens():
    run = read_run_config(ROOT / "configs/banking77.toml", {"data.train": public_data("banking77/train.csv")})
    data = Setup.read(run).training_data()
    for grid in Grid(), Grid(length_multiple=128):
        ids = [batch.sequence_ids for batch in map(data.stream(0, 32, 313, grid), range(313))]
        assert (np.concatenate(ids) > 0).mean() >= 0.75 and len({one.shape for one in ids}) <= 3
