import json
import shutil

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.architectures import BertFamily
from bertjax.core.model_config import Pooling
from bertjax.core.run_config import ArchitectureOverrides
from bertjax.core.schema import flatten
from bertjax.formats import hf, targets
from bertjax.formats.containers import safetensors, torch
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import ORIGINAL, sample
from tests.support.helpers import REFERENCE, assert_trees_close, edit_json

WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"


def rewritten(folder, change):
    path = folder / "model.safetensors"
    safetensors.write(path, change(safetensors.read(path)))
    return read_checkpoint(str(folder))


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"num_hidden_layers": 1}, "no place for the encoder tensors"),
        ({"num_attention_heads": 5}, "not a multiple"),
        ({"num_attention_heads": "4"}, "num_heads must be a whole number"),
    ],
)
def test_other_architectures_are_refused(hf_folder, changes, message):
    edit_json(hf_folder / "config.json", **changes)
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
    modules.insert(0, {"type": "sentence_transformers.models.Transformer", "path": ""})
    modules[-1]["path"] = "2_Normalize"
    (hf_folder / "modules.json").write_text(json.dumps(modules))
    (hf_folder / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    (hf_folder / "1_Pooling").mkdir()
    (hf_folder / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    bertjax.load(hf_folder).save(tmp_path / "saved")
    saved = read_checkpoint(str(tmp_path / "saved"))
    assert (saved.pooling, saved.max_length) == (Pooling("cls", normalize=True), 9)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "state_dict.model."])
def test_wrappers_make_no_difference(hf_folder, prefix):
    wrapped = rewritten(hf_folder, lambda tensors: {prefix + name: tensor for name, tensor in tensors.items()})
    assert_trees_close(wrapped.params, ORIGINAL.params)


def test_half_precision_is_widened_exactly(hf_folder):
    checkpoint = rewritten(hf_folder, lambda tensors: {name: x.astype(np.float16) for name, x in tensors.items()})
    assert_trees_close(checkpoint.params, {name: x.astype(np.float16) for name, x in flatten(ORIGINAL.params).items()})
    assert {tensor.dtype.name for tensor in flatten(checkpoint.params).values()} == {"float32"}


def test_pytorch_shards_are_joined(hf_folder):
    tensors = list(safetensors.read(hf_folder / "model.safetensors").items())
    (hf_folder / "model.safetensors").unlink()
    shards = {f"pytorch_model-{index + 1:05d}-of-00011.bin": dict(tensors[index::11]) for index in range(11)}
    for name, shard in shards.items():
        torch.write(hf_folder / name, shard)
    with pytest.raises(BertjaxError, match="has shards, but not"):
        read_checkpoint(str(hf_folder))
    weight_map = {key: name for name, shard in shards.items() for key in shard}
    (hf_folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_trees_close(read_checkpoint(str(hf_folder)).params, ORIGINAL.params)


@pytest.mark.parametrize("scope", ["bert/tf_bert_model_1/", ""])
def test_keras_scopes_are_left_out_of_names(scope):
    table = "bert/embeddings/position_embeddings/embeddings"
    assert hf.keras_name(scope + table) == table.replace("/", ".")
    names = [hf.keras_name(name + table) for name in (scope, "mlm___cls/tf_bert_model_1/")]
    assert hf.find_prefix(names, BertFamily().anchor) == "bert."


def test_weights_without_a_config_need_only_the_head_count(hf_folder):
    (hf_folder / "config.json").unlink()
    path = str((hf_folder / "model.safetensors").rename(hf_folder / "best.safetensors"))
    with pytest.raises(BertjaxError, match=r"architecture\.num_heads"):
        read_checkpoint(path)
    assert read_checkpoint(path, ArchitectureOverrides(num_heads=4)).config == ORIGINAL.config


def test_a_classifier_without_its_pooler_is_refused(tmp_path):
    targets.write(sample(), tmp_path, "hf")
    with pytest.raises(BertjaxError, match="lacks the tensors 'heads/pooler/kernel'"):
        rewritten(tmp_path, without("pooler"))


def test_an_old_sentence_transformers_folder_keeps_its_encoder_a_level_down(hf_folder):
    (hf_folder / "sentence_bert_config.json").write_text('{"max_seq_length": 7, "do_lower_case": true}')
    (hf_folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (hf_folder.parent / "modules.json").write_text('[{"type": "sentence_transformers.models.BERT", "path": "hf"}]')
    checkpoint = read_checkpoint(str(hf_folder.parent))
    assert checkpoint.max_length == 7 and checkpoint.tokenizer.encode("MY \u00c1").ids == [2, 9, 1, 3]


@pytest.mark.parametrize("offset", [1, 2, 5])
def test_the_number_of_the_first_position_survives(tmp_path, offset):
    original = sample("masked_lm", position_offset=offset)
    targets.write(original, tmp_path / "native", "native")
    bertjax.convert(tmp_path / "native", tmp_path / "hf", to="hf")
    values = json.loads((tmp_path / "hf/config.json").read_text())
    assert (values["model_type"], values["pad_token_id"]) == ("roberta", offset - 1)
    assert values["max_position_embeddings"] == 19 + offset
    again = read_checkpoint(str(tmp_path / "hf"))
    assert again.config == original.config
    assert_trees_close(again.params, original.params)


def test_a_first_position_that_no_family_keeps_is_announced(tmp_path, capsys):
    targets.write(sample("pretrain", position_offset=2), tmp_path, "hf")
    assert "position_ids start at 0, and not 2" in capsys.readouterr().err
