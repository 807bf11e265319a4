"""bertjax reads what each framework writes, for the families and heads that no reference checkpoint covers."""

import numpy as np
import pytest

import bertjax
from bertjax.core.schema import flatten
from bertjax.formats import targets
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import DEEP, sample
from tests.interop.comparing import SIZES, assert_same_outputs, random_inputs
from tests.support.helpers import assert_trees_close

pytestmark = pytest.mark.interop
CLASSES = [
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
]
DISTILBERT = {"vocab_size": 41, "dim": 30, "n_layers": 3, "n_heads": 6, "hidden_dim": 22, "num_labels": 3}


def settings_and_inputs(class_name, **changes):
    is_roberta = "Roberta" in class_name
    settings = DISTILBERT if "Distil" in class_name else SIZES | {"type_vocab_size": 2 - is_roberta, "num_labels": 3}
    if class_name.endswith("QuestionAnswering"):
        settings = settings | {"num_labels": 2}
    return settings | changes, random_inputs(2 - is_roberta, int(is_roberta), class_name.endswith("Choice"))


def in_half_precision(params):
    return {name: tensor.astype(np.float16) for name, tensor in flatten(params).items()}


@pytest.mark.parametrize(
    "class_name",
    [
        *(family + head for family in ("Roberta", "DistilBert", "MegatronBert") for head in ["Model", *CLASSES]),
        *("BertForMultipleChoice", "BertForNextSentencePrediction", "XLMRobertaForSequenceClassification"),
        *("MegatronBertForPreTraining", "ErnieForPreTraining"),
    ],
)
def test_transformers_classes(torch, tmp_path, class_name, capsys):
    settings, inputs = settings_and_inputs(class_name, **({"use_task_id": True} if "Ernie" in class_name else {}))
    torch("create", folder=tmp_path, class_name=class_name, settings=settings)
    theirs = torch("run", folder=tmp_path, inputs=inputs)
    if "NextSentence" in class_name:
        theirs["nsp_logits"] = theirs.pop("logits")
    assert_same_outputs(bertjax.load(tmp_path), inputs, theirs)
    assert "notice" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("class_name", "shard_size"),
    [
        *((f"TF{name}", "1GB") for name in ("BertModel", "BertForPreTraining", "BertForQuestionAnswering")),
        *((f"TF{family}{head}", "1GB") for family in ("Roberta", "DistilBert") for head in CLASSES[:2]),
        ("TFBertForSequenceClassification", "40KB"),
    ],
)
def test_transformers_tensorflow_classes(tensorflow, tmp_path, class_name, shard_size, capsys):
    settings, inputs = settings_and_inputs(class_name)
    theirs = tensorflow(
        "create_keras", folder=tmp_path, class_name=class_name, settings=settings, inputs=inputs, shard_size=shard_size
    )
    assert_same_outputs(bertjax.load(tmp_path), inputs, theirs)
    assert "notice" not in capsys.readouterr().err


@pytest.mark.parametrize("class_name", [*(f"Ernie{head}" for head in CLASSES), "BertForQuestionAnswering"])
def test_paddlenlp_classes(paddle, tmp_path, class_name):
    ernie = {"use_task_id": True, "task_id": 2, "hidden_act": "relu"} if "Ernie" in class_name else {}
    settings, inputs = settings_and_inputs(class_name, **ernie)
    if "MaskedLM" not in class_name:
        inputs["input_ids"][..., 1] = 0  # a padding token among the real ones
    paddle("create", folder=tmp_path, class_name=class_name, settings=settings)
    assert_same_outputs(bertjax.load(tmp_path), inputs, paddle("run", folder=tmp_path, inputs=inputs))


@pytest.mark.parametrize("zipped", [True, False])
def test_views_of_one_torch_buffer(torch, tmp_path, zipped):
    original = sample()
    targets.write(original, tmp_path, "torch")
    torch("resave", source=tmp_path / "pytorch_model.bin", destination=tmp_path / "best.pt", zipped=zipped)
    assert_trees_close(read_checkpoint(str(tmp_path / "best.pt")).params, in_half_precision(original.params))


def test_a_sharded_tensorflow_bundle(tensorflow, tmp_path):
    original = sample("pretrain", DEEP)
    targets.write(original, tmp_path, "tf1")
    tensorflow("resave_bundle", folder=tmp_path, prefix=tmp_path / "sharded")
    assert (tmp_path / "sharded.data-00002-of-00003").exists()
    assert_trees_close(read_checkpoint(str(tmp_path / "sharded")).params, in_half_precision(original.params))


@pytest.mark.parametrize(("mode", "bias"), [("mean", True), ("cls", False), ("max", True)])
def test_sentence_transformers_in_both_directions(torch, tmp_path, mode, bias):
    texts = ["Where is my card?", "", "how do i reset my password and pay a late order"]
    targets.write(sample("none"), tmp_path / "encoder", "hf")
    torch("create_embedder", encoder=tmp_path / "encoder", folder=tmp_path / "theirs", width=30, mode=mode, bias=bias)
    bertjax.convert(tmp_path / "theirs", tmp_path / "ours", to="hf")
    vectors = bertjax.load(tmp_path / "theirs").embed(texts)
    for folder in "theirs", "ours":
        np.testing.assert_allclose(vectors, torch("embed", folder=tmp_path / folder, texts=texts)["vectors"], atol=1e-5)
