import dataclasses
import json
import shutil

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core.adapter import Factors
from bertjax.formats.containers import safetensors
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.exports import export
from tests.support.adapters import BASES, as_if_trained, lora_setup
from tests.support.helpers import REFERENCE, ROOT, assert_trees_close, edit_json

ADAPTERS = REFERENCE / "adapters"
QUERY = "base_model.model.bert.encoder.layer.0.attention.self.query"


@pytest.fixture
def adapter(tmp_path):
    return shutil.copytree(ADAPTERS / "lora-classifier", tmp_path / "copy") / "adapter"


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """tests/interop runs the check, which starts a process."""
    monkeypatch.setattr(export, "check", lambda *_, **__: "Not checked")


def edit_tensors(folder, changes):
    tensors = safetensors.read(folder / "adapter_model.safetensors") | changes
    safetensors.write(folder / "adapter_model.safetensors", {name: x for name, x in tensors.items() if x is not None})


@pytest.mark.parametrize("case", ["lora-classifier", "lora-rslora-patterns"])
def test_an_adapter_gives_the_outputs_of_peft_and_is_written_again(case, tmp_path):
    model, expected = bertjax.load(ADAPTERS / case / "adapter"), np.load(ADAPTERS / case / "expected.npz")
    outputs = model(expected["input_ids"], expected["attention_mask"], expected["token_type_ids"])
    np.testing.assert_allclose(outputs.logits, expected["logits"], atol=1e-4)
    assert model.task.name == "classify" and model.params["heads"].keys() == {"pooler", "classifier"}
    model.export(tmp_path, "peft")
    assert_trees_close(bertjax.load(tmp_path).params, model.params, atol=1e-6)


@pytest.mark.parametrize("family", BASES)
def test_a_trained_adapter_survives_saving_and_export(family, tmp_path):
    task = ("classify", "pretrain", "tag", "embed")[list(BASES).index(family) % 4]
    setup = lora_setup(family, task, tmp_path, {"lora.targets": "query,value,mlp", "train.keep_start": 0.25})
    model = setup.model(as_if_trained(setup))
    model.save(tmp_path / "model")
    bertjax.load(tmp_path / "model").export(tmp_path / "peft", "peft")
    again, config = bertjax.load(tmp_path / "peft"), json.loads((tmp_path / "peft/adapter_config.json").read_text())
    heads = {head.name: model.params["heads"][head.name] for head in setup.task.heads}
    assert_trees_close(again.params["encoder"], model.params["encoder"], atol=1e-6)
    assert_trees_close({name: again.params["heads"][name] for name in heads}, heads)
    assert (again.task, again.pooling) == (model.task, model.pooling)
    assert (config["r"], config["lora_alpha"], config["rank_pattern"]) == (2, 2.25, {})


def test_a_run_from_an_adapter_keeps_the_first_base(tmp_path):
    first = lora_setup("modernbert", "classify", tmp_path, {"lora.targets": "query"})
    first.model(as_if_trained(first)).export(tmp_path / "first", "peft")
    second = lora_setup("modernbert", "classify", tmp_path, {"model": tmp_path / "first", "train.seed": 1})
    model = second.model(as_if_trained(second))
    model.export(tmp_path / "second", "peft")
    shutil.rmtree(tmp_path / "first")
    assert_trees_close(bertjax.load(tmp_path / "second").params, model.params, atol=1e-6)


def test_an_embedder_s_trained_dense_layer_travels_with_its_adapter(tmp_path):
    base = bertjax.load(BASES["bert"])
    heads = {"projection": {"kernel": np.ones((16, 5), "f"), "bias": np.zeros(5, "f")}}
    dataclasses.replace(base, params=base.params | {"heads": heads}, task=None).save(tmp_path / "base")
    setup = lora_setup("bert", "embed", tmp_path, {"model": tmp_path / "base", "embed.pooling": "cls"})
    model = setup.model(as_if_trained(setup))
    model.export(tmp_path / "peft", "peft")
    again = bertjax.load(tmp_path / "peft")
    assert_trees_close(again.params["heads"]["projection"], model.params["heads"]["projection"])
    assert again.pooling.mode == "cls" and (again.params["heads"]["projection"]["kernel"] != 1).all()


def test_the_base_may_be_given_in_any_format(adapter, tmp_path, cli):
    expected = read_checkpoint(str(adapter)).params
    bertjax.convert(adapter.parent / "base", tmp_path / "native")
    shutil.rmtree(adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./gone/base")
    assert "base=" in cli("inspect", adapter).error
    assert_trees_close(bertjax.load(adapter, base=tmp_path / "native").params, expected)
    for source, base, words in (adapter, adapter, "an adapter too"), (tmp_path / "native", adapter, "base is for"):
        with pytest.raises(BertjaxError, match=words):
            bertjax.load(source, base=base)
    with pytest.raises(BertjaxError, match=r"factors of .*query have the shapes"):
        bertjax.load(adapter, base=BASES["bert"])


def test_a_conversion_merges(adapter, tmp_path, cli):
    assert cli("convert", adapter, tmp_path / "hf", "--to", "hf").code == 0
    assert not list((tmp_path / "hf").glob("adapter*"))
    assert_trees_close(read_checkpoint(str(tmp_path / "hf")).params, read_checkpoint(str(adapter)).params)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, True) for key in ("use_dora", "lora_bias")],
        *[("init_lora_weights", value) for value in ("pissa_niter_4", "olora", "loftq")],
        ("trainable_token_indices", [1]),
        ("layer_replication", [[0, 2]]),
        ("peft_type", "IA3"),
        ("task_type", "CAUSAL_LM"),
        ("rank_pattern", {"(": 2}),
        ("lora_alpha", "high"),
    ],
)
def test_other_settings_are_refused_by_name(adapter, key, value):
    edit_json(adapter / "adapter_config.json", **{key: value})
    with pytest.raises(BertjaxError, match=key):
        read_checkpoint(str(adapter))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model.model.bert.embeddings.word_embeddings.lora_embedding_A": np.ones((4, 130), "f")}, "embedding_A"),
        ({f"{QUERY}.lora_B.weight": None}, "query.lora_A"),
    ],
)
def test_other_tensors_are_refused_by_name(adapter, changes, words):
    edit_tensors(adapter, changes)
    with pytest.raises(BertjaxError, match=words):
        read_checkpoint(str(adapter))


def test_a_pooler_that_peft_would_make_up_is_refused(tmp_path):
    setup = lora_setup("electra", "classify", tmp_path)
    setup.model(as_if_trained(setup)).export(tmp_path / "peft", "peft")
    edit_tensors(tmp_path / "peft", {f"base_model.model.classifier.dense.{name}": None for name in ("weight", "bias")})
    with pytest.raises(BertjaxError, match="pooler"):
        read_checkpoint(str(tmp_path / "peft"))


def test_an_adapter_is_written_only_while_it_is_the_whole_change(adapter, tmp_path):
    changed = bertjax.load(adapter, {"architecture.activation": "relu", "architecture.dropout": 0.3})
    with pytest.raises(BertjaxError, match=r"cannot hold 'architecture\.activation', so .* export it as hf"):
        changed.export(tmp_path / "relu", "peft")
    changed.export(tmp_path / "relu", "hf")
    assert bertjax.load(tmp_path / "relu").config.activation == "relu"
    model, base = bertjax.load(adapter), bertjax.load(adapter.parent / "base")
    with pytest.raises(BertjaxError, match="would replace"):
        model.export(adapter.parent / "base", "peft", force=True)
    edit_tensors(adapter, {f"{QUERY}.base_layer.bias": np.ones(24, "f")})
    with_bias = bertjax.load(adapter)
    assert (with_bias.params["encoder"]["layer_0"]["attention"]["query"]["bias"] == 1).all()
    for changed in base, with_bias, dataclasses.replace(model, params=base.params):
        with pytest.raises(BertjaxError, match=r"lora\.rank"):
            changed.export(tmp_path / "peft", "peft")
    assert not (tmp_path / "peft").exists()


def test_the_stored_folder_opens_without_its_base(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/model_v2_lora", tmp_path / "model")
    model = bertjax.load(folder)
    assert model.adapter.base == "acme/base" and model.adapter.is_in(model.params)
    a, b, scale = model.adapter.factors["encoder/layer_1/attention/value"]
    assert Factors(a.shape, b.shape, scale) == ((16, 2), (2, 16), 1.5)
    (folder / "lora.safetensors").write_bytes((folder / "lora.safetensors").read_bytes()[:-1] + b"\1")
    with pytest.raises(BertjaxError, match=r"lora\.safetensors is damaged"):
        bertjax.load(folder)
    bertjax.load(BASES["bert"]).save(folder)
    assert not (folder / "lora.safetensors").exists()
