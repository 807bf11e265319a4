"""No model folder or export says where anything is on the machine that wrote it."""

import shutil

import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core.privacy import without_paths
from bertjax.core.run_config import read_run_config
from bertjax.formats import native
from bertjax.training.outcome import provenance_of
from bertjax.training.start import read_start
from tests.formats.samples import TARGETS
from tests.support.adapters import as_if_trained
from tests.support.folders import CLASSIFIER, change_tensors, copy, read_json, update_json
from tests.support.helpers import ROOT, assert_trees_close


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr("bertjax.formats.exports.export.check", lambda *_, **__: "Not checked")
    monkeypatch.setattr("bertjax.formats.adapter_base._notes", lambda: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    copy(CLASSIFIER, tmp_path / "private.name/start")
    (tmp_path / "private.name/labels.txt").write_text("cat\ndog\n")
    (tmp_path / "private.name/train.csv").write_text("text,label\nthe river,cat\nthe key,dog\n")
    return tmp_path / "private.name"


def trained(home, start):
    keys = {"model": start, "data.train": home / "train.csv", "data.labels": str(home / "labels.txt")}
    run = read_run_config({"task": "classify", "lora.rank": 2} | keys)
    setup = read_start(run)
    described = provenance_of(setup, {"train": {"steps": 1}, "eval": {}})
    return setup.model(as_if_trained(setup)).with_origin(described)


def files_that_say(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if any(str(secret).encode() in path.read_bytes() for secret in secrets)]


@pytest.mark.slow
def test_no_file_has_a_path(home, tmp_path):
    trained(home, home / "start").save("out/model")
    for to in TARGETS:
        bertjax.convert("out/model", f"out/{to}", to=to)
    for format in "hf", "peft", "onnx", "stablehlo":
        bertjax.load("out/model").export(f"out/export-{format}", format)
    bertjax.load("out/model").export("out/int8", "onnx", quantize="int8")
    assert files_that_say(tmp_path / "out", "private.name", tmp_path, ROOT, "site-packages") == []
    assert '"labels.txt"' in (tmp_path / "out/export-hf/README.md").read_text()


def test_the_base_is_found_here_and_asked_for_elsewhere(home, tmp_path):
    model = trained(home, home / "start")
    model.export("adapter", "peft")
    assert_trees_close(bertjax.load("adapter").params, model.params, atol=1e-6)
    with pytest.raises(BertjaxError, match="which it would replace"):
        bertjax.convert("adapter", home / "start", force=True)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(BertjaxError, match=r"\./start does not exist.* base=\.\.\."):
        bertjax.load("adapter")
    change_tensors(copy(CLASSIFIER, tmp_path / "start"), lambda old: {name: x + 1 for name, x in old.items()})
    with pytest.raises(BertjaxError, match="has other weights than the model that the adapter was trained on"):
        bertjax.load("adapter")
    assert_trees_close(bertjax.load("adapter", base=home / "start").params, model.params, atol=1e-6)


def test_a_relative_base_keeps_the_name_that_it_was_given(home, tmp_path):
    copy(CLASSIFIER, tmp_path / "models/start")
    trained(home, "models/start").export("adapter", "peft")
    assert read_json(tmp_path / "adapter/adapter_config.json")["base_model_name_or_path"] == "./models/start"


def test_the_paths_in_an_earlier_folder_are_not_passed_on(home, tmp_path):
    trained(home, home / "start").save("old")
    manifest = read_json(tmp_path / "old" / native.MANIFEST)
    adapter = {key: x for key, x in manifest["adapter"].items() if not key.startswith(("base_", "model_"))}
    update_json(tmp_path / "old" / native.MANIFEST, version=2, adapter=adapter | {"base": str(home / "start")})
    update_json(tmp_path / "old/provenance.json", version=1, settings={"data.labels": [str(home / "labels.txt")]})
    model = bertjax.load("old")
    model.save("out/model")
    model.export("out/peft", "peft")
    assert files_that_say(tmp_path / "out", "private.name") == []
    assert_trees_close(bertjax.load("out/peft").params, model.params, atol=1e-6)


def test_only_paths_are_cut():
    paths = ["/home/ada/a.txt", "~/work/a.txt", "gs://acme/a.txt", "C:\\Users\\ada\\a.txt", "../ada/a.txt"]
    others = ["acme/bert", "attention/query", "query: ", "/", 3]
    assert without_paths({"key": (*paths, *others)}) == {"key": [*["a.txt"] * len(paths), *others]}
