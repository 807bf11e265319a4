"""Pretraining as ModernBERT does it: byte pairs, long rows, and the shipped configs."""

import dataclasses

import jax
import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core.run_config import TokenizerConfig, read_run_config
from bertjax.core.task import Grid
from bertjax.data import vocabulary
from bertjax.data.vocabulary import NewVocabulary
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start
from tests.support.corpora import write_documents
from tests.support.helpers import ROOT, assert_trees_close, results

CORPUS = ROOT / "bertjax/samples/corpus.txt"
SMALL = {"num_layers": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "vocab_size": 300}


def trained(model="modernbert-base", size=400, **given):
    return NewVocabulary.of(model, size, TokenizerConfig(**given)).train(CORPUS.read_text().splitlines)


def test_byte_pairs_lose_no_text_and_are_the_same_every_time():
    tokenizer, text = trained(), "The  Caf\u00e9\t\u6d77 \U0001f600\n"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert tokenizer.vocab_size == 400 and tokenizer.backend.to_str() == trained().backend.to_str()
    assert tokenizer.encode("a [MASK]", "b").ids == list(
        map(tokenizer.id_of, ["[CLS]", "a", "[MASK]", "[SEP]", "b", "[SEP]"])
    )
    with pytest.raises(BertjaxError, match="the bytes alone take 261"):
        trained(size=260)


def test_the_keys_choose_the_kind_and_the_casing():
    def seen(tokenizer):
        return type(tokenizer.backend.model).__name__, tokenizer.decode(tokenizer.encode("Th\u00e9").ids)

    assert seen(trained("tiny")) == seen(trained(kind="wordpiece")) == ("WordPiece", "the")
    assert seen(trained("tiny", kind="bpe", lowercase=True)) == ("BPE", "th\u00e9")
    assert seen(trained(strip_accents=True)) == ("BPE", "The")


def test_a_prepared_corpus_fills_rows_of_8192(cli, tmp_path):
    text, corpus = tmp_path / "text.txt", tmp_path / "corpus"
    write_documents(text, 1000, 0)
    command = "prepare", text, "-o", corpus, "--tokenizer", "modernbert-base", "architecture.vocab_size=280"
    assert cli(*command).code == 0
    assert "prepared with other tokenizer" in cli(*command, "tokenizer.kind=wordpiece").error

    def batch(**keys):
        run = read_run_config(ROOT / "configs/modernbert_8192.toml", {"pretrain.masking": "whole_word"} | keys)
        return read_train_data(read_start(run)).stream(0, 2, 1, Grid())(0)

    prepared = batch(data={"train": corpus})
    assert prepared.token_ids.shape == (2, 8192) and prepared.sequence_ids[0].all()
    assert prepared.weights["masked_lm"].sum() / (prepared.token_ids > 3).sum() == pytest.approx(0.3, abs=0.005)
    assert max(leaf.size for leaf in jax.tree.leaves(prepared)) == 2 * 8192
    raw = batch(data={"train": text}, architecture={"vocab_size": 280})
    jax.tree.map(np.testing.assert_array_equal, prepared, raw)
    with pytest.raises(BertjaxError, match="there is a BPE one already"):
        batch(data={"train": corpus}, tokenizer={"kind": "wordpiece"})


@pytest.mark.slow
def test_both_stages_train_and_the_first_resumes_exactly(tmp_path, monkeypatch):
    keys = {"data.train": CORPUS, "train.moments": "bfloat16", "train": {"steps": 4, "batch_size": 8, "log_every": 1}}
    first = keys | {"architecture": SMALL | {"max_positions": 16}, "data.max_length": 16, "output": tmp_path / "first"}
    config = ROOT / "configs/bert_modern.toml"
    whole = bertjax.train(config, first | {"output": tmp_path / "whole"})
    bertjax.train(config, first, callbacks=[lambda event: event.step == 2])
    monkeypatch.setattr(vocabulary, "train_byte_pairs", None)
    with pytest.raises(BertjaxError, match=r"cannot resume.*train\.moments"):
        bertjax.train(config, first | {"train.moments": "float32"})
    assert_trees_close(bertjax.train(config, first).params, whole.params)
    assert results(tmp_path / "first")["train"]["resumed_from"] == 2

    second = keys | {"model": tmp_path / "first/model", "data.max_length": 160, "output": tmp_path / "second"}
    bertjax.train(ROOT / "configs/bert_modern_long.toml", second)
    longer = bertjax.load(tmp_path / "second/model")
    assert longer.config == dataclasses.replace(whole.config, max_positions=8192, rope_theta=160_000)
    assert_trees_close(longer.params, whole.params, atol=2e-3)
    assert longer.tokenize(["the " * 9000])["input_ids"].shape == (1, 8192)
