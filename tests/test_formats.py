import dataclasses
import json
import shutil

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core.model_config import ModelConfig, Pooling
from bertjax.core.run_config import TokenizerConfig
from bertjax.core.schema import MASKED_LM, NEXT_SENTENCE, POOLER, Head, flatten
from bertjax.formats import native, remap
from bertjax.formats.containers import safetensors
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.dialects import hf
from bertjax.formats.tokenizer_files import read_tokenizer
from tests.helpers import REFERENCE, assert_trees_close, edit_json, random_params

ORIGINAL = read_checkpoint(str(REFERENCE / "hf-safetensors/model"))
WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
SPECIALS = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"


def rewritten(folder, change):
    path = folder / "model.safetensors"
    safetensors.write(path, change(safetensors.read(path)))
    return read_checkpoint(str(folder))


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


@pytest.mark.parametrize("seed", range(10))
def test_remapping_is_invertible(seed):
    rng = np.random.default_rng(seed)
    vocab, hidden, layers, inner = map(int, rng.integers(1, 13, 4))
    config = ModelConfig(vocab, hidden, layers, 1, inner, 5)
    heads = tuple(head for head in (POOLER, MASKED_LM, NEXT_SENTENCE, Head("classifier", 3)) if rng.random() < 0.5)
    ours, wrapper = flatten(random_params(config, heads, seed)), rng.choice(["", "module.", "_orig_mod."])
    theirs = remap.write(ours, hf.table(wrapper + rng.choice(["", "bert."]), wrapper), layers)
    remapped = remap.read(theirs, hf.table(*hf.find_prefixes(theirs)), layers)
    assert len(theirs) == len(ours) and not remapped.unknown
    assert_trees_close(remapped.tensors, ours)


@pytest.mark.parametrize(
    "change",
    [
        renamed("LayerNorm.weight", "LayerNorm.gamma"),
        renamed(WORDS, DECODER),
        lambda tensors: tensors | {DECODER: tensors[WORDS]},
        lambda tensors: tensors | {"bert.embeddings.position_ids": np.arange(12)[None]},
    ],
)
def test_harmless_spellings_load_quietly(hf_folder, change, capsys):
    assert_trees_close(rewritten(hf_folder, change).params, ORIGINAL.params)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("layer.1.output.dense.bias"), r"'bert\.encoder\.layer\.1\.output\.dense\.bias' are missing"),
        (without("pooler.dense.bias"), "lacks the tensors 'heads/pooler/bias'"),
        (lambda tensors: tensors | {DECODER: tensors[WORDS] + 1}, "their values differ"),
        (lambda tensors: tensors | {"bert.embeddings.position_ids": np.ones((1, 12), int)}, "holds something else"),
        (lambda tensors: tensors | {WORDS: tensors[WORDS].astype(np.int8)}, "quantized"),
        (lambda tensors: tensors | {WORDS: tensors[WORDS][:5]}, r"has shape \(5, 16\)"),
    ],
)
def test_wrong_tensors_are_refused(hf_folder, change, message):
    with pytest.raises(BertjaxError, match=message):
        rewritten(hf_folder, change)


def test_unknown_heads_are_announced(hf_folder, capsys):
    rewritten(hf_folder, lambda tensors: tensors | {"head.gamma": np.ones(2, np.float32)})
    assert "left out 'head.gamma'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "swish"}, "hidden_act is 'swish'"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"num_hidden_layers": 1}, "no place for the encoder tensors"),
        ({"num_attention_heads": 5}, "not a multiple"),
    ],
)
def test_other_architectures_are_refused(hf_folder, changes, message):
    edit_json(hf_folder / "config.json", **changes)
    with pytest.raises(BertjaxError, match=message):
        read_checkpoint(str(hf_folder))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: b"", "cut short"),
    ],
)
def test_damaged_weights_are_named_as_such(hf_folder, damage, message):
    path = hf_folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BertjaxError, match=message):
        read_checkpoint(str(hf_folder))


def test_an_absent_shard_is_named(tmp_path):
    folder = shutil.copytree(REFERENCE / "hf-sharded-bf16/model", tmp_path / "sharded")
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(BertjaxError, match="lacks the shards 'model-00002"):
        read_checkpoint(str(folder))


def test_sentence_transformers_settings_are_kept(hf_folder, tmp_path):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": "1_Pooling"} for kind in ("Pooling", "Normalize")
    ]
    (hf_folder / "modules.json").write_text(json.dumps(modules))
    (hf_folder / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    (hf_folder / "1_Pooling").mkdir()
    (hf_folder / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    bertjax.load(hf_folder).save(tmp_path / "saved")
    saved = read_checkpoint(str(tmp_path / "saved"))
    assert (saved.pooling, saved.max_length) == (Pooling("cls", normalize=True), 9)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_token_id_is_its_physical_line(tmp_path, ending):
    (tmp_path / "vocab.txt").write_bytes((SPECIALS + "\u2028\n##\u2028\n\nx\nx\ncat\n").replace("\n", ending).encode())
    assert read_tokenizer(tmp_path / "vocab.txt").encode("Cat").ids == [2, 10, 3]


def test_casing_is_inferred_announced_and_can_be_overridden(tmp_path, capsys):
    path = tmp_path / "vocab.txt"
    path.write_text(SPECIALS + "Cat\ncat\n")
    assert read_tokenizer(path).encode("Cat").ids[1] == 5
    assert "keeps its case" in capsys.readouterr().err
    assert read_tokenizer(path, lowercase=True).encode("Cat").ids[1] == 6
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert read_tokenizer(path).encode("Cat").ids[1] == 6


def test_limits_stored_in_a_tokenizer_are_ignored(hf_folder):
    backend = read_tokenizer(hf_folder / "vocab.txt").backend
    backend.enable_truncation(4)
    backend.enable_padding(length=9)
    backend.save(str(hf_folder / "tokenizer.json"))
    assert len(read_checkpoint(str(hf_folder)).tokenizer.encode("where is my card")) == 6


def test_a_vocabulary_longer_than_the_table_is_refused(hf_folder):
    with (hf_folder / "vocab.txt").open("a") as file:
        file.write("extra\n")
    with pytest.raises(BertjaxError, match="38 tokens, but the model embeds only 37"):
        read_checkpoint(str(hf_folder))


def test_a_preset_takes_its_vocabulary_size_from_the_tokenizer(hf_folder):
    assert read_checkpoint("tiny", tokenizer=TokenizerConfig(str(hf_folder))).config.vocab_size == 37


def test_native_round_trip_stores_encoder_and_heads_apart(tmp_path):
    native.write(ORIGINAL, tmp_path / "model")
    again = read_checkpoint(str(tmp_path / "model"))
    assert_trees_close(again.params, ORIGINAL.params)
    assert (again.config, again.task) == (ORIGINAL.config, ORIGINAL.task)
    assert again.tokenizer.encode("My Cards", "[MASK]").ids == ORIGINAL.tokenizer.encode("My Cards", "[MASK]").ids
    assert_trees_close(safetensors.read(tmp_path / "model/heads.safetensors"), ORIGINAL.params["heads"])


def test_saving_replaces_only_an_earlier_model(tmp_path, hf_folder, monkeypatch):
    with pytest.raises(BertjaxError, match="holds other files"):
        native.write(ORIGINAL, hf_folder)
    folder = tmp_path / "model"
    native.write(ORIGINAL, folder)
    (folder / "notes.txt").write_text("mine")
    native.write(dataclasses.replace(ORIGINAL, max_length=7), folder)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors, "write", full_disk)
    with pytest.raises(BertjaxError, match="No space left"):
        native.write(ORIGINAL, folder)
    assert read_checkpoint(str(folder)).max_length == 7 and (folder / "notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hf", "model"]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    native.write(ORIGINAL, tmp_path)
    edit_json(tmp_path / native.MANIFEST, version=native.VERSION + 1)
    with pytest.raises(BertjaxError, match="upgrade bertjax"):
        read_checkpoint(str(tmp_path))


@pytest.mark.parametrize("seed", range(24))
def test_a_damaged_native_folder_gives_a_clear_error(tmp_path, seed):
    rng = np.random.default_rng(seed)
    native.write(ORIGINAL, tmp_path)
    path = sorted(tmp_path.iterdir())[seed % 4]
    content = bytearray(path.read_bytes())
    at = rng.integers(len(content) - 2)
    content[at] ^= 0x80
    path.write_bytes(content if seed % 3 else content[:at])
    with pytest.raises(BertjaxError, match=path.name):
        read_checkpoint(str(tmp_path))
