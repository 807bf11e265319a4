"""PEFT opens the adapters that bertjax writes, and bertjax those that PEFT writes, with the same outputs."""

import os

import numpy as np
import pytest

import bertjax
from bertjax.architectures.registry import family_for
from bertjax.formats.exports import check, export
from tests.interop.comparing import SIZES, assert_same_outputs, random_inputs
from tests.support.adapters import BASES, as_if_trained, lora_setup
from tests.support.folders import ADAPTER, CLASSIFIER, copy

pytestmark = pytest.mark.interop
CLASSES = {
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
    "span": "ForQuestionAnswering",
    "choice": "ForMultipleChoice",
    "pretrain": "ForMaskedLM",
    "embed": "Model",
}
LACKING = {(family, task) for family in ("nomic-bert", "eurobert") for task in ("span", "choice")}


@pytest.mark.parametrize(("family", "task"), [(f, t) for f in BASES for t in CLASSES if (f, t) not in LACKING])
def test_peft_reads_ours(torch, tmp_path, monkeypatch, family, task):
    monkeypatch.setattr(export, "check", lambda *_, **__: "Not checked")
    setup = lora_setup(family, task, tmp_path, {"lora.targets": "query,value,mlp"} if task == "tag" else {})
    model, inputs = setup.model(as_if_trained(setup)), random_inputs(types=1, pad=1, choices=task == "choice")
    model.export(tmp_path / "peft", "peft")
    class_name = family_for(setup.checkpoint).class_name + CLASSES[task]
    labels = len(model.labels) or 2
    folders = {"base": BASES[family], "folder": tmp_path / "peft"}
    theirs = torch("run_adapter", **folders, class_name=class_name, labels=labels, inputs=inputs)
    assert_same_outputs(model, inputs, theirs)


@pytest.mark.parametrize("family", BASES)
def test_we_read_peft_s(torch, tmp_path, family):
    settings = {"task_type": "TOKEN_CLS", "target_modules": "all-linear", "r": 3, "use_rslora": True, "bias": "all"}
    settings["exclude_modules"] = ["classifier"]  # which PEFT saves whole
    class_name = family_for(lora_setup(family, "tag", tmp_path).checkpoint).class_name + CLASSES["tag"]
    inputs, folders = random_inputs(types=1, pad=1), {"base": BASES[family], "folder": tmp_path}
    theirs = torch("create_adapter", **folders, class_name=class_name, settings=settings, inputs=inputs)
    assert_same_outputs(bertjax.load(tmp_path), inputs, theirs)


def test_ernies_adapters_both_ways(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "PYTHON", os.environ["BERTJAX_TORCH_PYTHON"])
    base, class_name, inputs = tmp_path / "base", "ErnieForTokenClassification", random_inputs(types=1, pad=1)
    torch("create", folder=base, class_name="ErnieModel", settings=SIZES | {"use_task_id": True})
    settings = {"task_type": "TOKEN_CLS", "target_modules": ["query", "value"]}
    theirs = torch(
        "create_adapter", base=base, folder=tmp_path, class_name=class_name, settings=settings, inputs=inputs
    )
    model = bertjax.load(tmp_path)
    assert_same_outputs(model, inputs, theirs)
    model.export(tmp_path / "ours", "peft")
    assert "Checked in peft" in (tmp_path / "ours/README.md").read_text()


def test_an_adapter_beside_its_weights_is_applied_as_in_transformers(torch, tmp_path):
    folder, inputs = copy(ADAPTER, copy(CLASSIFIER, tmp_path / "both")), random_inputs()
    logits = torch("run_auto", folder=folder, inputs=inputs)["logits"]
    np.testing.assert_allclose(
        bertjax.load(folder)(inputs["input_ids"], inputs["attention_mask"]).logits, logits, atol=1e-4
    )


def test_an_export_is_checked_in_peft(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "PYTHON", os.environ["BERTJAX_TORCH_PYTHON"])
    setup = lora_setup("modernbert", "classify", tmp_path)
    setup.model(as_if_trained(setup)).export(tmp_path / "peft", "peft")
    assert "Checked in peft" in (tmp_path / "peft/README.md").read_text()
