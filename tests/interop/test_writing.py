"""Each framework reads what bertjax writes, and computes the same outputs."""

import numpy as np
import pytest

import bertjax
from bertjax import Model
from bertjax.formats import targets
from bertjax.formats.containers import tf_bundle
from tests.formats.samples import DEEP, HEADS, roberta_tokenizer, sample
from tests.interop.comparing import assert_same_ids, assert_same_outputs, random_inputs

pytestmark = pytest.mark.interop
TEXTS = ["Where is my CARD?", "r\u00e9fund [MASK] orders", "\u4e2d\u6587 \U0001f600"]


def written(checkpoint, folder, to):
    """The model as it was before it was written, so that no reader of ours takes part."""
    targets.write(checkpoint, folder, to)
    return Model(checkpoint.config, checkpoint.params)


def check_folder(peer, checkpoint, folder, to, pad=0, unstored=()):
    model = written(checkpoint, folder, to)
    inputs = random_inputs(checkpoint.config.type_vocab_size, pad, choices="choice" in checkpoint.params["heads"])
    theirs = peer("run", folder=folder, inputs=inputs)
    assert [name for name in theirs["problems"] if not any(part in name for part in unstored)] == []
    if unstored and "pooler" not in checkpoint.params["heads"]:
        theirs.pop("pooler_output", None)
    assert_same_outputs(model, inputs, theirs)
    if labels := (checkpoint.task or {}).get("labels"):
        assert list(theirs["labels"]) == labels
    assert_same_ids(checkpoint.tokenizer, TEXTS, peer("tokenize", folder=folder, texts=TEXTS))


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("to", ["hf", "torch"])
def test_transformers_reads_bert(torch, tmp_path, to, kind):
    check_folder(torch, sample(kind, DEEP, activation="gelu_tanh", norm_epsilon=1e-3), tmp_path, to)


@pytest.mark.parametrize("kind", ["masked_lm", "classify", "tag", "span", "choice"])
@pytest.mark.parametrize("family", ["roberta", "distilbert", "megatron-bert"])
def test_transformers_reads_the_other_families(torch, tmp_path, family, kind):
    changes = {
        "roberta": {"tokenizer": roberta_tokenizer(tmp_path / "bpe"), "vocab_size": 300, "type_vocab_size": 1},
        "distilbert": {"type_vocab_size": 0, "pooler_activation": "relu"},
        "megatron-bert": {"norm_position": "pre"},
    }[family]
    check_folder(torch, sample(kind, **changes), tmp_path / "out", "hf", pad=int(family == "roberta"))
    assert f'"model_type": "{family}"' in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize("kind", HEADS)
def test_paddlenlp_reads_bert(paddle, tmp_path, kind):
    """Its BERT always has a pooler, even under a head that does not use one."""
    check_folder(paddle, sample(kind, DEEP, norm_epsilon=1e-3), tmp_path, "paddle", unstored=["pooler"])


@pytest.mark.parametrize("kind", ["pretrain", "classify", "span"])
def test_tensorflow_reads_every_tensor(tensorflow, tmp_path, kind):
    model = written(sample(kind, DEEP), tmp_path, "tf1")
    theirs, ours = tensorflow("read_bundle", folder=tmp_path), tf_bundle.read(tmp_path / "bert_model.ckpt")
    assert theirs.keys() == ours.keys() and all(np.array_equal(theirs[name], ours[name]) for name in ours)
    if kind == "pretrain":
        assert_same_outputs(model, random_inputs(), tensorflow("run_tf1", folder=tmp_path, inputs=random_inputs()))


@pytest.mark.parametrize(
    ("norm_position", "activation"), [("pre", "gelu_erf"), ("pre", "gelu_tanh"), ("post", "gelu_erf")]
)
def test_transformers_converter_reads_megatron(tensorflow, tmp_path, norm_position, activation):
    checkpoint = sample("pretrain", DEEP, norm_position=norm_position, activation=activation, norm_epsilon=1e-5)
    model = written(checkpoint, tmp_path, "megatron")
    theirs = tensorflow("run_megatron", folder=tmp_path, inputs=random_inputs())
    assert theirs["logits"].shape[-1] == 128 and theirs["logits"][..., 41:].max() < -1000
    assert_same_outputs(model, random_inputs(), theirs | {"logits": theirs["logits"][..., :41]})


def test_a_model_that_bertjax_trained_runs_elsewhere(torch, paddle, classify, tmp_path):
    model, inputs = bertjax.train(classify), random_inputs()
    for to, peer in ("hf", torch), ("paddle", paddle):
        bertjax.convert(tmp_path / "run/model", tmp_path / to, to=to)
        theirs = peer("run", folder=tmp_path / to, inputs=inputs)
        assert_same_outputs(model, inputs, theirs)
        assert tuple(theirs["labels"]) == model.labels
