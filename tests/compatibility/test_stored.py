"""Files that the release wrote. tests/stored/README.md says which tests open the others."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import bertjax
from tests.compatibility import runs
from tests.compatibility.interface import MODEL, STORED

INTERRUPTED = STORED / "v2_interrupted"


def read(path):
    return json.loads(Path(path).read_text())


def restricted(today, release):
    """Today's JSON without the keys that were added since."""
    if isinstance(today, dict) and isinstance(release, dict):
        return {key: restricted(value, release[key]) for key, value in today.items() if key in release}
    return today


def test_a_version_1_model_folder_gives_its_answers():
    model = bertjax.load(MODEL)
    assert (model.labels, model.max_length) == (("card", "password", "refund"), 20)
    answers = runs.answers(model)
    for name, expected in read(STORED / "model_v1.json").items():
        assert answers[name] == pytest.approx(expected, abs=1e-5), name


def test_serving_json_keeps_its_keys_and_their_meanings(tmp_path):
    bertjax.load(MODEL).export(tmp_path, "hf")
    release = read(STORED / "serving_v1.json")
    assert restricted(read(tmp_path / "serving.json"), release) == release


def unpack(name):
    with tarfile.open(INTERRUPTED / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")


def assert_resumes_as_if_never_stopped(name, step):
    params = runs.named(bertjax.train(runs.INTERRUPTED[name]).params)
    assert read("run/results.json")["train"]["resumed_from"] == step
    history, expected = runs.history(), read(INTERRUPTED / f"{name}.json")
    assert history == {key: pytest.approx(value, rel=1e-4) for key, value in expected.items()}
    final = load_file(INTERRUPTED / f"{name}.safetensors")
    assert params.keys() == final.keys()
    for key, tensor in final.items():
        np.testing.assert_allclose(params[key], tensor, atol=2e-5, rtol=0, err_msg=key)


@pytest.mark.parametrize("name", ["lamb", "best", "pairs"])
def test_an_interrupted_version_2_run_resumes(name, among_inputs):
    """In `best` step 2 stays the best, so the final parameters come from an older checkpoint than the resumed one."""
    unpack(name)
    assert_resumes_as_if_never_stopped(name, 3)


def test_a_version_2_run_stopped_in_an_evaluation_resumes_twice(among_inputs):
    """The first attempt only finishes that evaluation, so the second opens the old arrays after today's code has."""
    unpack("unlogged")
    assert read("run/checkpoints/4/checkpoint.json")["unlogged"]
    bertjax.train(runs.INTERRUPTED["unlogged"], {"train.steps": 4})
    assert runs.history()["eval_loss"] == pytest.approx(read(INTERRUPTED / "unlogged.json")["eval_loss"][:2], rel=1e-4)
    assert_resumes_as_if_never_stopped("unlogged", 4)
