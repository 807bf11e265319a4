"""Earlier model folders get what they did not record."""

import numpy as np
import pytest

import bertjax
from bertjax.formats import native
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import roberta_tokenizer, sample
from tests.support.folders import copy, read_json, update_json
from tests.support.helpers import ROOT

STORED = ROOT / "tests/stored"


def test_the_first_roberta_folders_skip_the_padding_id():
    model = bertjax.load(STORED / "model_v1_roberta")
    assert model.config.position_offset == 2
    padded = model(np.array([[1, 1, 0, 40, 2]]), np.array([[0, 0, 1, 1, 1]])).last_hidden_state
    np.testing.assert_allclose(padded[:, 2:], model(np.array([[0, 40, 2]])).last_hidden_state, atol=1e-5)
    assert read_checkpoint(str(STORED / "model_v1")).config.position_offset == 0


def test_a_new_folder_without_an_offset_gets_none(tmp_path):
    native.write(
        sample(tokenizer=roberta_tokenizer(tmp_path / "bpe"), vocab_size=300, type_vocab_size=1), tmp_path / "new"
    )
    assert read_checkpoint(str(tmp_path / "new")).config.position_offset == 0


@pytest.mark.parametrize(
    ("labels", "provenance", "expected"),
    [
        ("a b c", None, True),
        ("a b c", {"settings": {"train.seed": 0}}, True),
        ("a b c", {"settings": {"data.labels": ["a", "b", "c"]}}, False),
        ("a b c", {"base_model": "acme/converted"}, False),
        ("b a c", None, False),
        ("LABEL_0 LABEL_1 LABEL_2", None, False),
    ],
)
def test_labels_that_training_sorted_are_known_as_such(tmp_path, labels, provenance, expected):
    manifest = read_json(copy(STORED / "model_v1", tmp_path) / native.MANIFEST)
    update_json(tmp_path / native.MANIFEST, task=manifest["task"] | {"labels": labels.split()})
    if provenance:
        update_json(tmp_path / "provenance.json", version=1, crc32=manifest["crc32"], **provenance)
    assert read_checkpoint(str(tmp_path)).task.get("alphabetical", False) == expected


def test_version_3_opens():
    model = bertjax.load(STORED / "model_v3")
    assert (model.task.name, model.task.activation, model.data_keys) == ("rerank", "sigmoid", {"long_texts": "cut"})
    assert (model.pooling.similarity, model.pooling.is_cross_encoder, model.pooling.prompt) == ("dot", True, "ask")
    assert (model.adapter.base, model.adapter.model_type) == ("./base", "ernie") and model.adapter.is_in(model.params)
    assert model.provenance["overlap"]["in_training"] == 1
