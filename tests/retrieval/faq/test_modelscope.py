"""ModelScope's checkpoints, against the responses of ModelScope's own pipeline."""

import json
import shutil

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError, FaqPipeline
from bertjax.core.schema import flatten
from bertjax.formats.containers import torch
from bertjax.formats.detect import read_checkpoint
from tests.retrieval.faq.samples import CASES, COSINE, MGIMN, RELATION, REQUEST, assert_same_response
from tests.support.helpers import assert_trees_close, edit_json


def edited(case, tmp_path, change=None, **configuration):
    folder = shutil.copytree(case / "model", tmp_path / "model")
    edit_json(folder / "configuration.json", **configuration)
    if change:
        tensors = {name: np.array(tensor) for name, tensor in torch.read(folder / "pytorch_model.bin").items()}
        torch.write(folder / "pytorch_model.bin", change(tensors))
    return str(folder)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_responses_are_modelscopes_also_after_conversion(case, cli, tmp_path):
    expected = json.loads((case / "response.json").read_text())
    assert_same_response(cli("faq", case / "model", case / "request.json").lines[0], expected)
    bertjax.convert(case / "model", tmp_path / "native")
    assert_same_response(FaqPipeline(tmp_path / "native")(json.loads((case / "request.json").read_text())), expected)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_tensor_is_accounted_for_with_the_prefix_or_without(case, tmp_path, capsys):
    checkpoint = read_checkpoint(str(case / "model"))
    assert checkpoint.format == "modelscope"
    assert {name for status in checkpoint.statuses.values() for name in status.used_as} == flatten(
        checkpoint.params
    ).keys()
    old = edited(case, tmp_path, lambda tensors: {name.removeprefix("network."): x for name, x in tensors.items()})
    assert_trees_close(read_checkpoint(old).params, checkpoint.params)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("level", "rows"), [("instance", slice(64, 112)), ("episode", slice(112, 160))])
def test_a_level_of_interaction_that_is_off_gets_zeros(level, rows, tmp_path):
    name = "network.fuse_proj.model.weight_v"
    settings = {"network": "mgimnnet", f"{level}_level_interaction": False}
    off = edited(MGIMN, tmp_path / "off", lambda x: x | {name: np.delete(x[name], rows, 1)}, model=settings)
    zeroed = edited(MGIMN, tmp_path / "0", lambda x: x | {name: x[name] * ~np.isin(range(160), range(160)[rows])})
    assert_trees_close(read_checkpoint(off).params, read_checkpoint(zeroed).params, atol=1e-6)


def test_the_preprocessors_settings_come_with_the_model(tmp_path):
    folder = edited(COSINE, tmp_path, preprocessor={"query_set": "asked", "sequence_length": 5, "max_seq_length": 9})
    inputs = bertjax.FaqPreprocessor(folder)({"asked": "where is my order ?", "support_set": REQUEST["support_set"]})
    assert inputs["query"].tolist() == [bertjax.load(folder).tokenizer.encode("where is my order ?").ids[:5]]


@pytest.mark.parametrize(
    ("case", "section", "message"),
    [
        (COSINE, {"metric": "relation"}, "lack the tensors 'network.metrics_layer"),
        (COSINE, {"network": "siamese"}, r"configuration\.json: network must be one of 'protonet', 'mgimnnet'"),
        (COSINE, [], "model must be an object"),
        (MGIMN, {"network": "mgimnnet", "episode_level_interaction": False}, "fuse_proj does not fit"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(case, section, message, tmp_path):
    with pytest.raises(BertjaxError, match=message):
        read_checkpoint(edited(case, tmp_path, model=section))


@pytest.mark.parametrize("to", ["hf", "tf1", "paddle", "megatron"])
def test_no_other_format_drops_the_heads_silently(to, tmp_path):
    with pytest.raises(BertjaxError, match="cannot hold this model"):
        bertjax.convert(RELATION / "model", tmp_path / "out", to)
