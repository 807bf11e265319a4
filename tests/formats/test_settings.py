"""A setting that would change the result is honoured or refused."""

import dataclasses
import json

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError, ModelConfig
from bertjax.core.model_config import Pooling
from bertjax.data.sequences import model_types
from bertjax.formats import native, targets
from bertjax.formats.containers import safetensors
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import sample
from tests.support.helpers import ROOT, TINY, edit_json, featurizer


def written(folder, kind="none", **files):
    """A Transformers folder, with these changes to its JSON files."""
    targets.write(sample(kind), folder, "hf")
    for name, changes in files.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return str(folder)


def ids(folder, text):
    return read_checkpoint(folder).tokenizer.encode(text).ids


def test_added_tokens_beside_tokenizer_json(tmp_path, capsys):
    added, special = {"parcel": 37, "[E1]": 38, "stale": 90}, {"additional_special_tokens": ["[E1]"]}
    folder = written(tmp_path, added_tokens=added, special_tokens_map=special)
    assert ids(folder, "my PARCEL [E1] card") == [2, 9, 37, 38, 21, 3]
    assert "added tokens 'stale' have no place" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "expected"), [("BertTokenizer", [2, 1, 1, 3]), ("PreTrainedTokenizerFast", [1, 1, 21])]
)
def test_a_named_class_rebuilds_tokenizer_json_from_its_settings(tmp_path, kind, expected):
    settings = {"tokenizer_class": kind, "tokenize_chinese_chars": False, "strip_accents": False}
    assert (
        ids(written(tmp_path, tokenizer={"post_processor": None}, tokenizer_config=settings), "北京 cárd") == expected
    )


def test_a_tokenizer_class_in_the_models_config(tmp_path):
    folder = written(tmp_path, config={"tokenizer_class": "BertJapaneseTokenizer"})
    for name in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / name).unlink()
    assert "the BertJapaneseTokenizer that" in read_checkpoint(folder).unrun[0]


@pytest.mark.parametrize(("class_name", "offset"), [("BertForMaskedLM", 0), ("RobertaForMaskedLM", 2)])
def test_model_type_is_overruled_only_by_the_class_and_the_names_together(tmp_path, class_name, offset):
    config = {"model_type": "roberta", "pad_token_id": 1, "architectures": [class_name]}
    assert read_checkpoint(written(tmp_path, "masked_lm", config=config)).config.position_offset == offset


def test_a_single_token_type_serves_both_texts():
    single = dataclasses.replace(featurizer(), config=dataclasses.replace(TINY, type_vocab_size=1))
    assert model_types(np.array([0, 1]), single).tolist() == [0, 0]


def test_an_adapter_that_names_no_base_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    safetensors.write(tmp_path / "adapter_model.safetensors", {"query.lora_A.weight": np.ones((2, 30), np.float32)})
    for source in tmp_path, tmp_path / "adapter_model.safetensors":
        with pytest.raises(BertjaxError, match="does not name its base"):
            read_checkpoint(str(source))


def test_stale_placeholders_are_no_labels(tmp_path):
    folder = written(tmp_path, "classify", config={"id2label": {"0": "LABEL_0", "1": "LABEL_1"}})
    assert read_checkpoint(folder).task["labels"] == ["LABEL_0", "LABEL_1", "LABEL_2"]
    edit_json(tmp_path / "config.json", id2label={"0": "no", "1": "yes"})
    with pytest.raises(BertjaxError, match="give it the keys 0 to 2"):
        read_checkpoint(folder)


def test_truncation_of_texts_and_vectors_survives_conversion(tmp_path):
    files = {"tokenizer_config": {"truncation_side": "left"}, "config_sentence_transformers": {"truncate_dim": 4}}
    bertjax.convert(written(tmp_path / "first", **files), tmp_path / "native")
    bertjax.convert(tmp_path / "native", tmp_path / "hf", to="hf")
    for folder in tmp_path / "hf", ROOT / "tests/stored/model_v2_truncating":
        again = read_checkpoint(str(folder))
        assert again.pooling.truncate_dim == 4
        assert again.tokenizer.encode_batch(["track my card"], 4)[0].ids == [2, 9, 21, 3]


@pytest.mark.parametrize(
    ("file", "usual", "unusual"),
    [
        ("config", {"use_cache": True, "directionality": "bidi", "pruned_heads": {}}, {"auto_map": {"AutoModel": "x"}}),
        ("tokenizer_config", {"never_split": None, "do_basic_tokenize": True}, {"do_basic_tokenize": False}),
        ("sentence_bert_config", {"transformer_task": "feature-extraction"}, {"query_length": 32}),
        ("config_sentence_transformers", {"model_type": "SentenceTransformer"}, {"model_type": "ColBERT"}),
        ("1_Pooling/config", {"include_prompt": False}, {"pooling_weights": [1, 2]}),
    ],
)
def test_a_key_that_changes_the_result_is_an_unrun_part(tmp_path, capsys, file, usual, unusual):
    assert read_checkpoint(written(tmp_path, **{file: usual})).unrun == ()
    assert not capsys.readouterr().err
    edit_json(tmp_path / f"{file}.json", **unusual)
    [part] = read_checkpoint(str(tmp_path)).unrun
    assert part.startswith(f"{next(iter(unusual))}=") and part.endswith(f"{file}.json")


def test_a_key_that_transformers_ignores_is_ignored(tmp_path, capsys):
    assert read_checkpoint(written(tmp_path, config={"trained_by": "acme"})).unrun == ()
    assert 'ignoring trained_by="acme"' in capsys.readouterr().err


def test_no_escape_code_reaches_the_terminal(tmp_path, cli):
    code = "\x1b[2J\x9b\u202e"
    folder = written(tmp_path, "classify", config={"id2label": {"0": code, "1": "a", "2": "b"}, code: code})
    tensors = {name: np.array(x) for name, x in safetensors.read(tmp_path / "model.safetensors").items()}
    safetensors.write(tmp_path / "model.safetensors", tensors | {code: np.ones(1, np.float32)})
    ran = cli("inspect", folder)
    assert ran.out.count(r"\x1b[2J\x9b\u202e") == 3
    assert not set("\x1b\x9b\u202e") & set(ran.out + ran.err + cli("inspect", tmp_path / code).error)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 10**9}, "from 0 to 1,000"),
        ({"vocab_size": 10**12}, "at most 10,000,000"),
        ({"cnn_widths": (1, 10**9)}, "at most 10,000,000"),
        ({"hidden_size": 1_200_000}, "the limit is 20,000,000,000"),
        ({"num_heads": 0}, "num_heads must be"),
        ({"activation": "gelu"}, "activation must be"),
        ({"dropout": float("nan")}, "dropout must be"),
    ],
)
def test_an_invalid_config_cannot_be_made(changes, message):
    with pytest.raises(BertjaxError, match=message):
        ModelConfig(**changes)


def test_only_what_can_be_read_back_is_saved(tmp_path):
    with pytest.raises(BertjaxError, match="mode must be"):
        Pooling("average")
    for model in dataclasses.replace(sample(), max_length=0), sample(vocab_size=9):
        with pytest.raises(BertjaxError, match=r"max_length must be|embeds only 9"):
            native.write(model, tmp_path)
    native.write(sample(max_positions=np.int64(7), cnn_widths=[2]), tmp_path)
    assert read_checkpoint(str(tmp_path)).config == sample(max_positions=7, cnn_widths=(2,)).config
