"""What sentence-transformers declares in a folder means the same in bertjax, and again after an export."""

import os

import numpy as np
import pytest

import bertjax
from bertjax.formats.exports import check
from tests.support.folders import EMBEDDER, copy, list_modules, reranker, update_json

pytestmark = pytest.mark.interop
QUERY, PASSAGES = "where is the key", ["the river", "a book in the harbour"]
PAIRS = [(QUERY, passage) for passage in PASSAGES]


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid", "Tanh"])
def test_a_cross_encoders_prompt_and_activation(torch, tmp_path, monkeypatch, activation):
    monkeypatch.setattr(check, "PYTHON", os.environ["BERTJAX_TORCH_PYTHON"])
    torch(
        "create_cross_encoder", source=reranker(tmp_path / "plain"), folder=tmp_path / "theirs", activation=activation
    )
    model = bertjax.load(tmp_path / "theirs")
    model.export(tmp_path / "ours", "hf")
    scores = [answer["score"] for answer in model.predict(PAIRS)]
    for folder in "theirs", "ours":
        theirs = torch("rerank", folder=tmp_path / folder, query=QUERY, passages=PASSAGES)["scores"]
        np.testing.assert_allclose(scores, theirs, atol=1e-5)


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan"])
def test_a_similarity(torch, tmp_path, name):
    list_modules(copy(EMBEDDER, tmp_path / "source"), "Transformer", "Pooling")
    update_json(tmp_path / "source/config_sentence_transformers.json", similarity_fn_name=name)
    bertjax.convert(tmp_path / "source", tmp_path / "hf", to="hf")
    scores = [answer["score"] for answer in bertjax.load(tmp_path / "source", {"task": "embed"}).predict(PAIRS)]
    theirs = torch("similarity", folder=tmp_path / "hf", first=[QUERY] * 2, second=PASSAGES)["scores"]
    np.testing.assert_allclose(scores, theirs, rtol=1e-4)
