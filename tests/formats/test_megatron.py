import dataclasses
import shutil

import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.core.run_config import ArchitectureOverrides
from bertjax.formats.containers import torch
from bertjax.formats.containers.pickles import Inert
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.megatron_ranks import FILE
from tests.formats.samples import DEEP, copy_of, sample
from tests.support.helpers import REFERENCE, assert_trees_close

MODEL = sample("pretrain", DEEP, vocab_size=37, intermediate_size=24, norm_position="pre", norm_epsilon=1e-5)


def save(folder, version=3, ranks=1, stages=1, chunks=1, edit=lambda saved, rank, stage: None, **args):
    """MODEL, cut up as Megatron does it. Nothing here comes from bertjax's own table."""
    encoder, heads, config = MODEL.params["encoder"], MODEL.params["heads"], MODEL.config

    def share(tensor, rank, axis=0):
        return np.split(tensor, ranks, axis)[rank]

    def whole(name, module):
        return {
            f"{name}weight": module["kernel"].T if "kernel" in module else module["scale"],
            f"{name}bias": module["bias"],
        }

    def fuse(attention, leaf, rank):
        parts = np.stack([share(attention[name][leaf].T, rank) for name in ("query", "key", "value")])
        parts = parts.reshape(3, config.num_heads // ranks, config.head_size, -1)
        fused = parts.transpose({0: (0, 1, 2, 3), 1: (1, 2, 0, 3)}.get(version, (1, 0, 2, 3)))
        return fused.reshape(3 * config.hidden_size // ranks, -1).squeeze()

    def layer(params, rank):
        attention, mlp = params["attention"], params["mlp"]
        return {
            **whole("input_norm.", params["attention_norm"]),
            "self_attention.query_key_value.weight": fuse(attention, "kernel", rank),
            "self_attention.query_key_value.bias": fuse(attention, "bias", rank),
            "self_attention.dense.weight": share(attention["output"]["kernel"].T, rank, 1),
            "self_attention.dense.bias": attention["output"]["bias"],
            **whole("post_attention_norm.", params["mlp_norm"]),
            **{name: share(tensor, rank) for name, tensor in whole("mlp.dense_h_to_4h.", mlp["input"]).items()},
            "mlp.dense_4h_to_h.weight": share(mlp["output"]["kernel"].T, rank, 1),
            "mlp.dense_4h_to_h.bias": mlp["output"]["bias"],
        }

    def chunk(index, rank):
        count, tables = config.num_layers // (stages * chunks), encoder["embeddings"]
        words = {"weight": share(np.pad(tables["words"], ((0, 11), (0, 0))), rank)}
        stack = {
            f"layers.{local}.{name}": tensor
            for local in range(count)
            for name, tensor in layer(encoder[f"layer_{index * count + local}"], rank).items()
        }
        model = {"language_model": {"encoder": stack}}
        if index == 0:
            model["language_model"]["embedding"] = {
                "word_embeddings": words,
                "position_embeddings": {"weight": tables["positions"]},
                "tokentype_embeddings": {"weight": tables["types"]},
            }
        if index == stages * chunks - 1:
            stack |= whole("final_norm.", encoder["final_norm"])
            model["language_model"]["pooler"] = whole("dense.", heads["pooler"])
            model["binary_head"] = whole("", heads["next_sentence"])
            head = heads["masked_lm"]
            bias = {"bias": share(np.pad(head["bias"], (0, 11), constant_values=50), rank)}
            model["lm_head"] = bias | whole("dense.", head["transform"]) | whole("norm.", head["norm"])
            model |= {"word_embeddings_for_head": words} if stages > 1 else {}
        return model

    sizes = {"tensor_model_parallel_size": ranks, "pipeline_model_parallel_size": stages}
    args = {"num_attention_heads": 6, "tokenizer_type": "BertWordPieceCase", **sizes, **args}
    for rank, stage in np.ndindex(ranks, stages):
        saved = {f"model{one if chunks > 1 else ''}": chunk(one * stages + stage, rank) for one in range(chunks)}
        saved |= {"args": Inert("argparse.Namespace", (), args), "checkpoint_version": version}
        edit(saved, rank, stage)
        path = folder / "iter_0000007" / (f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else "")) / FILE
        path.parent.mkdir(parents=True)
        torch.write(path, saved)
    (folder / "latest_checkpointed_iteration.txt").write_text("7\n")
    shutil.copy(REFERENCE / "megatron-core-tp2/model/vocab.txt", folder)
    return str(folder)


@pytest.mark.parametrize("version", [0, 1, 2, 3])
@pytest.mark.parametrize(("ranks", "stages", "chunks"), [(1, 1, 1), (3, 1, 1), (2, 4, 1), (2, 2, 3)])
def test_every_order_and_division_gives_the_same_model(tmp_path, version, ranks, stages, chunks):
    checkpoint = read_checkpoint(save(tmp_path, version, ranks, stages, chunks))
    assert checkpoint.config == MODEL.config
    assert_trees_close(checkpoint.params, MODEL.params)
    assert checkpoint.tokenizer.encode("My my").ids == [2, 1, 9, 3]  # its args say that it is cased


@pytest.mark.parametrize("absent", ["mp_rank_00_000", "mp_rank_01_001", "mp_rank_0*_001"])
def test_missing_shards_are_named(tmp_path, absent):
    save(tmp_path, ranks=2, stages=2)
    for folder in tmp_path.glob(f"*/{absent}"):
        shutil.rmtree(folder)
    with pytest.raises(BertjaxError, match=f"the shards '{absent.replace('*', '0')}'.* are missing"):
        read_checkpoint(str(tmp_path))


def other_save(saved, rank, stage):
    saved["model"]["binary_head"]["bias"] = saved["model"]["binary_head"]["bias"] + rank


def as_gpt(saved, rank, stage):
    model = saved["model"]["language_model"]
    del model["pooler"], model["embedding"]["tokentype_embeddings"]
    saved["model"] = {"language_model": model}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": 4}, "checkpoint_version is 4"),
        ({"ranks": 2, "edit": other_save}, "every rank should hold the same binary_head.bias"),
        ({"edit": as_gpt}, "not a BERT"),
        ({"swiglu": True}, "swiglu is True"),
        ({"num_layers": 13}, r"layers\.12\..* are missing"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(tmp_path, options, message):
    with pytest.raises(BertjaxError, match=message):
        read_checkpoint(save(tmp_path, **options))


def test_the_head_count_is_never_guessed(tmp_path, capsys):
    source = save(tmp_path, version=0, edit=lambda saved, *_: (saved.pop("args"), saved.pop("checkpoint_version")))
    with pytest.raises(BertjaxError, match=r"set architecture\.num_heads"):
        read_checkpoint(source)
    assert_trees_close(read_checkpoint(source, ArchitectureOverrides(num_heads=6)).params, MODEL.params)
    assert "has no args; using gelu_erf" in capsys.readouterr().err


def test_the_residual_flag_makes_it_post_norm(tmp_path):
    checkpoint = read_checkpoint(save(tmp_path, apply_residual_connection_post_layernorm=True))
    ours, theirs = checkpoint.params["encoder"], MODEL.params["encoder"]
    assert checkpoint.config == dataclasses.replace(MODEL.config, norm_position="post")
    assert_trees_close(ours["embedding_norm"], theirs["layer_0"]["attention_norm"])
    assert_trees_close(ours["layer_9"]["attention_norm"], theirs["layer_9"]["mlp_norm"])
    assert_trees_close(ours["layer_9"]["mlp_norm"], theirs["layer_10"]["attention_norm"])
    assert_trees_close(ours["layer_11"]["mlp_norm"], theirs["final_norm"])


def test_any_level_of_the_folder_or_its_zip_names_it(tmp_path):
    folder = copy_of("megatron-v0-tp2", tmp_path)
    shutil.make_archive(str(folder / "download"), "zip", folder, "iter_0009024")
    expected = read_checkpoint(str(folder)).params
    for name in "iter_0009024", "iter_0009024/mp_rank_01", f"iter_0009024/mp_rank_01/{FILE}", "download.zip":
        assert_trees_close(read_checkpoint(str(folder / name)).params, expected)


def test_without_a_vocabulary_the_padding_stays_and_is_announced(tmp_path, capsys):
    folder = copy_of("megatron-classifier", tmp_path)
    (folder / "vocab.txt").unlink()
    assert read_checkpoint(str(folder)).config.vocab_size == 128
    assert "pad its vocabulary" in capsys.readouterr().err


def test_the_distributed_format_is_refused_by_name(tmp_path):
    (tmp_path / "iter_0000001").mkdir()
    (tmp_path / "iter_0000001/__0_0.distcp").touch()
    with pytest.raises(BertjaxError, match="torch_dist"):
        read_checkpoint(str(tmp_path))
