"""Checkpoints that other frameworks wrote, against the outputs that those frameworks computed."""

import jax
import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core.schema import flatten
from bertjax.formats.containers import leveldb, pdparams, torch
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.tokenizer_files import read_tokenizer
from tests.formats.samples import CASES, public
from tests.support.helpers import REFERENCE


@pytest.mark.parametrize("case", CASES)
def test_outputs_are_the_source_frameworks(case):
    expected = dict(np.load(REFERENCE / case / "expected.npz"))
    inputs = {name: expected.pop(name) for name in ("input_ids", "attention_mask", "token_type_ids")}
    model = bertjax.load(REFERENCE / case / "model")
    outputs, is_real = model(**inputs), inputs["attention_mask"] == 1
    unrecorded = {"logits", "nsp_logits"} if case == "keras-bert-h5" else set()  # its heads give probabilities
    found = {path[0].name for path, _ in jax.tree.leaves_with_path(outputs)} - {"head_outputs"}
    assert found == expected.keys() | unrecorded | {"sentence_embedding"}
    for name, values in expected.items():
        real = is_real if values.shape[:2] == is_real.shape else ...
        np.testing.assert_allclose(np.asarray(getattr(outputs, name))[real], values[real], atol=5e-5, rtol=0)
    assert model.tokenizer.encode("Where is my card?").ids == [2, 14, 7, 9, 21, 35, 3]


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_is_accounted_for_and_only_guesses_are_announced(case, capsys):
    checkpoint = read_checkpoint(str(REFERENCE / case / "model"))
    assert {name for status in checkpoint.statuses.values() for name in status.used_as} == flatten(
        checkpoint.params
    ).keys()
    assert all(status.used_as or status.note for status in checkpoint.statuses.values())
    notices = capsys.readouterr().err
    if case.startswith(("tf1", "keras")):
        assert "which GELU" in notices and "lower-cased" in notices
        given = {"architecture.activation": "gelu_erf", "tokenizer.lowercase": False}
        report = bertjax.inspect(REFERENCE / case / "model", given)
        assert report["architecture"]["activation"] == "gelu_erf" and not report["tokenizer"]["lowercase"]
        notices = capsys.readouterr().err
    assert notices == ""


def test_positions_can_be_cut_and_pretraining_heads_left_out():
    path, ids = REFERENCE / "tf1-pretraining/model", np.array([[2, 9, 30, 3]])
    short = bertjax.load(path, {"architecture.max_positions": 4, "architecture.pretraining_heads": False})
    assert short.params["encoder"]["embeddings"]["positions"].shape == (4, 16)
    assert list(short.params["heads"]) == ["pooler"] and short.task is None
    np.testing.assert_allclose(short(ids).pooler_output, bertjax.load(path)(ids).pooler_output, atol=1e-6)
    with pytest.raises(BertjaxError, match=r"positions has shape \(12, 16\)"):
        bertjax.load(path, {"architecture.max_positions": 13})


def test_an_imported_tagger_keeps_its_labels(tmp_path):
    bertjax.load(REFERENCE / "torch-bin-legacy/model").save(tmp_path)
    model = bertjax.load(tmp_path)
    assert model.labels == ("O", "B-PER", "I-PER")
    assert model.predict(["my card"])[0]["words"] == ["my", "card"]


@pytest.mark.parametrize(("name", "hidden", "ignored"), [("allennlp-bert-xsmall", 20, 0), ("keras-bert-tf1", 4, 93)])
def test_public_checkpoints_open(name, hidden, ignored):
    assert sum(not tensor["used_as"] for tensor in bertjax.inspect(public(name))["tensors"]) == ignored
    vectors = bertjax.load(public(name)).embed(["all work"])
    assert vectors.shape == (1, hidden) and np.isfinite(vectors).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bert-base-chinese", r"lists 206 tensors, but their data is missing: 'bert_model\.ckpt\.data-00000-of-00001'"),
        ("tf1-snappy-index", "lists 619 tensors, but their data is missing"),
        ("keras-bert-h5", "attention is not BERT's: activation is 'gelu'"),
        ("paddle-quantum/decoder.pdparams", "not a BERT"),
        ("torch-tensors/tensor_float32_proto2.pt", "not a BERT"),
    ],
)
def test_public_files_that_are_no_whole_bert_say_why(name, message):
    with pytest.raises(BertjaxError, match=message):
        read_checkpoint(str(public(name)))


def test_public_containers_hold_what_their_sources_say():
    paths = list(public("torch-tensors").glob("*.pt"))
    assert len(paths) == 16
    for path in paths:
        tensor, dtype = np.asarray(torch.read(path)["tensor"]), path.name.split("_")[1]
        expected = np.array([1, -2, 3, -4] if dtype == "int64" else [1.2, -3.4, 5.6, -7.8], dtype)
        assert tensor.dtype == dtype and np.array_equal(tensor, expected)
    assert sum(b"/adam_" in key for key in leveldb.read(public("tf1-snappy-index/bert_model.ckpt.index"))) == 412
    for name in "decoder.pdparams", "vsql.pdparams", "LiH_VQE_parameters.pdtensor":
        tensors = pdparams.read(public("paddle-quantum") / name)
        assert tensors and all(tensor.dtype.kind == "f" and np.isfinite(tensor).all() for tensor in tensors.values())
    chinese = read_tokenizer(public("bert-base-chinese/vocab.txt"))
    assert (chinese.vocab_size, chinese.id_of("\u2028"), chinese.id_of("##\u2028")) == (21128, 343, 13502)
