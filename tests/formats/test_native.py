import dataclasses
import json

import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.formats import native, targets
from bertjax.formats.containers import safetensors
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import ORIGINAL, TARGETS
from tests.support.helpers import ROOT, assert_trees_close, edit_json

OWN_HEAD = {"heads/mine/temperature": np.float32(0.5), "heads/mine/inner/cube": np.ones((2, 1, 3), np.float32)}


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


@pytest.mark.parametrize(
    ("changes", "tensors"), [({"position_offset": 2}, {}), ({"family": "acme"}, {}), ({}, OWN_HEAD)]
)
def test_later_keys_and_heads_are_stored(tmp_path, changes, tensors):
    config = dataclasses.replace(ORIGINAL.config, **changes)
    native.write(ORIGINAL.with_tensors(ORIGINAL.tensors | tensors, config=config), tmp_path)
    assert json.loads((tmp_path / native.MANIFEST).read_text())["version"] == native.VERSION
    again = native.read(tmp_path)
    assert again.config == config
    assert {name: again.tensors[name].shape for name in tensors} == {name: x.shape for name, x in tensors.items()}


def test_a_stored_version_2_folder_opens():
    stored = native.read(ROOT / "tests/stored/model_v2")
    assert (stored.config.position_offset, stored.config.family, stored.heads) == (2, "acme", {"mine"})
    for name, tensor in OWN_HEAD.items():
        np.testing.assert_array_equal(stored.tensors[name], tensor, strict=True)


@pytest.mark.parametrize("to", TARGETS[1:])
def test_foreign_formats_refuse_a_tasks_own_heads_by_name(tmp_path, to):
    own = ORIGINAL.with_tensors(ORIGINAL.tensors | OWN_HEAD | {"heads/other/bias": np.ones(1, np.float32)})
    with pytest.raises(BertjaxError, match=f"{to} cannot hold this model: .* 'heads/mine', 'heads/other'$"):
        targets.write(own, tmp_path / "out", to)
