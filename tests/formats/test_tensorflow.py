import sys

import cramjam
import h5py
import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.core.run_config import ArchitectureOverrides
from bertjax.formats.containers import leveldb, tf_bundle
from bertjax.formats.containers.wire import Cursor, varint
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import copy_of
from tests.support.helpers import REFERENCE, assert_trees_close

PREFIX = "model.ckpt-776"
DATA = f"{PREFIX}.data-00000-of-00001"
EXPECTED = read_checkpoint(str(REFERENCE / "tf1-classifier/model")).params


@pytest.fixture
def folder(tmp_path):
    return copy_of("tf1-classifier", tmp_path)


def rewrite(prefix, destination, extra):
    tf_bundle.write(destination, {name: np.asarray(tensor) for name, tensor in tf_bundle.read(prefix).items()} | extra)


@pytest.mark.parametrize("name", [PREFIX, f"{PREFIX}.index", DATA, "checkpoint"])
def test_any_of_its_names_opens_a_checkpoint(folder, name):
    assert_trees_close(read_checkpoint(str(folder / name)).params, EXPECTED)


@pytest.mark.parametrize("name", ["", PREFIX])
@pytest.mark.parametrize("absent", [f"{PREFIX}.index", DATA])
def test_a_missing_file_is_named(folder, name, absent):
    (folder / absent).unlink()
    with pytest.raises(BertjaxError, match=f"{absent} is missing|missing: '{absent}'"):
        read_checkpoint(str(folder / name))


def test_among_several_the_latest_is_read(folder):
    rewrite(folder / PREFIX, folder / "model.ckpt-90", {"output_bias": np.zeros(3)})
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "gs://bucket/run/{PREFIX}"\r\n')
    assert_trees_close(read_checkpoint(str(folder)).params, EXPECTED)
    (folder / "checkpoint").unlink()
    with pytest.raises(BertjaxError, match="several checkpoints"):
        read_checkpoint(str(folder))


def test_every_optimizers_state_is_skipped(folder, capsys):
    slots = [f"output_weights/{slot}" for slot in ("adam_v", "Adam_1", "BERTAdam", "LAMB")]
    names = [*slots, "bert/embeddings/word_embeddings/AdamWeightDecayOptimizer", "beta1_power", "loss_scale"]
    rewrite(folder / PREFIX, folder / "other", dict.fromkeys(names, np.ones(2)))
    assert_trees_close(read_checkpoint(str(folder / "other")).params, EXPECTED)
    assert "left out" not in capsys.readouterr().err


def test_a_flipped_bit_fails_the_checksum(folder):
    content = bytearray((folder / DATA).read_bytes())
    content[5000] ^= 1
    (folder / DATA).write_bytes(content)
    with pytest.raises(BertjaxError, match=r"bert/.* fails its checksum"):
        read_checkpoint(str(folder))


def test_an_index_may_be_compressed(folder):
    path = folder / f"{PREFIX}.index"
    entries = leveldb.read(path)
    leveldb.write(path, entries)
    plain, table = path.read_bytes(), bytearray()

    def add(block):
        packed = bytes(cramjam.snappy.compress_raw(block)) + b"\1"
        handle = varint(len(table)) + varint(len(packed) - 1)
        table.extend(packed + leveldb.checksum(packed))
        return handle

    data, one_restart = add(plain[: Cursor(plain[-48:]).varint() - 5]), bytes(4) + b"\1\0\0\0"
    handles = add(one_restart) + add(bytes([0, 1, len(data)]) + b"z" + data + one_restart)
    path.write_bytes(table + handles.ljust(40, b"\0") + plain[-8:])
    assert leveldb.read(path) == entries


def test_keras_weights_alone_need_the_head_count(tmp_path):
    whole, alone = REFERENCE / "keras-bert-h5/model/model.h5", tmp_path / "weights.h5"
    with h5py.File(whole) as source, h5py.File(alone, "w") as target:
        for layer, group in source["model_weights"].items():
            for name, weight in group.get(layer, {}).items():
                target[f"{layer}/{layer}_1/{name}"] = weight[()]
    with pytest.raises(BertjaxError, match=r"architecture\.num_heads"):
        read_checkpoint(str(alone))
    assert_trees_close(
        read_checkpoint(str(alone), ArchitectureOverrides(num_heads=4)).params, read_checkpoint(str(whole)).params
    )


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(BertjaxError, match="`keras` extra"):
        read_checkpoint(str(REFERENCE / "keras-bert-h5/model"))
