"""Whatever the bytes, reading ends soon, runs nothing, and fails only with a BertjaxError."""

import io
import json
import os
import pickle
import time
import zipfile

import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.base.files import HEADER_LIMIT
from bertjax.formats import targets
from bertjax.formats.containers import pickles, torch
from bertjax.formats.containers.pickles import Inert, Persistent
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import CASES, TARGETS, copy_of, sample
from tests.formats.test_paddle import Call
from tests.support.helpers import edit_json

ROUNDS = int(os.environ.get("BERTJAX_DAMAGE_ROUNDS", 12))
WEIGHTS = {
    "hf-safetensors": "model.safetensors",
    "torch-bin-zip": "pytorch_model.bin",
    "torch-bin-legacy": "pytorch_model.bin",
    "hf-flax": "flax_model.msgpack",
    "keras-bert-h5": "model.h5",
    "ernie": "model_state.pdparams",
    "tf1-squad": "model.ckpt-576.data-00000-of-00001",
    "tf1-classifier": "model.ckpt-776.index",
    "megatron-core-tp2": "iter_0001330/mp_rank_01/model_optim_rng.pt",
}


def is_refused(folder):
    start = time.process_time()
    try:
        read_checkpoint(str(folder))
    except BertjaxError:
        return True
    finally:
        assert time.process_time() - start < 3
    return False


@pytest.mark.parametrize("case", WEIGHTS)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (lambda content: b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: b"", "is empty"),
    ],
)
def test_bad_downloads_are_named_as_such(tmp_path, case, damage, message):
    path = copy_of(case, tmp_path) / WEIGHTS[case]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BertjaxError, match=f"{path.name} is .*" + message.removeprefix("is ")):
        read_checkpoint(str(tmp_path / case))


@pytest.mark.parametrize("source", [*TARGETS, "torch-bin-legacy", "hf-flax", "megatron-v0-tp2"])
def test_damaged_bytes(tmp_path, source):
    if source in TARGETS:
        targets.write(sample("pretrain", hidden_size=6, intermediate_size=2, num_layers=1), tmp_path, source)
    folder, rng, refused = tmp_path if source in TARGETS else copy_of(source, tmp_path), np.random.default_rng(0), 0
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        for turn in range(ROUNDS):
            content, at = bytearray(whole), rng.integers(min(len(whole), 3000) if turn % 2 else len(whole))
            content[at : at + 1 + turn % 3] = rng.bytes(rng.integers(4))
            path.write_bytes(content if turn % 4 else whole[:at])
            refused += is_refused(folder)
        path.write_bytes(whole)
    assert refused >= ROUNDS // 2


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.startswith(("ernie", "paddle-old", "tf1-c", "hf-flax"))]
)
def test_config_values_of_the_wrong_kind(tmp_path, case):
    path, refused = next(copy_of(case, tmp_path).glob("*config.json")), 0
    whole = path.read_text()
    for key in json.loads(whole):
        for value in None, "x", -1, 10**12, [[]], {"0": []}:
            edit_json(path, **{key: value})
            refused += is_refused(path.parent)
            path.write_text(whole)
    assert refused


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model_state.pdparams"])
def test_nothing_in_a_pickle_is_run(tmp_path, name):
    marker = tmp_path / "ran"
    (tmp_path / name).write_bytes(pickle.dumps(Call(open, str(marker), "w")))
    with pytest.raises(BertjaxError, match="nothing in it was run"):
        read_checkpoint(str(tmp_path))
    assert not marker.exists()


def test_a_pickle_cannot_claim_memory_or_recurse(tmp_path):
    loop = {}
    loop["self"] = loop
    for content in (
        b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"),
        pickle.dumps(loop),
        b"\x80\x02" + b"N" * (1 << 21),
    ):
        (tmp_path / "model_state.pdparams").write_bytes(content)
        assert is_refused(tmp_path)


@pytest.mark.parametrize(
    ("count", "offset", "shape", "strides"),
    [(4, 0, (1 << 20, 1 << 20), (0, 0)), (4, 3, (2,), (1,)), (4, 0, (2,), (9,)), (1 << 40, 0, (4,), (1,))],
)
def test_a_tensor_must_lie_within_its_file(tmp_path, count, offset, shape, strides):
    storage, header = Persistent(("storage", Inert("torch.FloatStorage"), "0", "cpu", count)), io.BytesIO()
    pickles.dump({"weight": Inert("torch._utils._rebuild_tensor_v2", (storage, offset, shape, strides))}, header, 2)
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", header.getvalue())
        archive.writestr("archive/data/0", bytes(16))
    with pytest.raises(BertjaxError, match="damaged"):
        np.asarray(torch.read(tmp_path / "model.pt")["weight"])


@pytest.mark.parametrize(
    ("case", "name"),
    [("hf-safetensors", "model.safetensors"), ("hf-safetensors", "config.json"), ("tf1-squad", "model.ckpt-576.index")],
)
def test_a_huge_header_is_refused_unread(tmp_path, case, name):
    with (copy_of(case, tmp_path) / name).open("wb") as file:
        file.write((HEADER_LIMIT + 1).to_bytes(8, "little"))
        file.truncate(2 * HEADER_LIMIT)
    with pytest.raises(BertjaxError, match="the limit is 16 MiB"):
        read_checkpoint(str(tmp_path / case))
