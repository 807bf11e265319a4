import dataclasses

import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.formats import native
from bertjax.formats.containers import safetensors
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import ORIGINAL
from tests.support.helpers import assert_trees_close, edit_json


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
