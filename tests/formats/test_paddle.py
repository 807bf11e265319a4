import pickle

import numpy as np
import pytest

from bertjax import BertjaxError
from bertjax.formats.containers import pdparams
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import copy_of
from tests.support.helpers import REFERENCE, edit_json

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_every_way_that_paddle_stores_a_tensor(tmp_path, protocol):
    state = {
        "plain": MATRIX,
        "fortran": np.asfortranarray(MATRIX),
        "bfloat16": (MATRIX.view(np.uint32) >> 16).astype(np.uint16),
        "named": Call(tuple, ("linear_0.w_0", MATRIX)),
        "lod": Call(eval, "data", {"data": MATRIX}),
        "big@@.0": MATRIX.ravel()[:4],
        "big@@.1": MATRIX.ravel()[4:],
        "UnpackBigParamInfor@@": {"big": {"OriginShape": (2, 3), "slices": ["big@@.0", "big@@.1"]}},
        "StructuredToParameterName@@": {"plain": "linear_1.w_0"},
    }
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps(state, protocol))
    tensors = pdparams.read(tmp_path / "model.pdparams")
    assert tensors.keys() == {"plain", "fortran", "bfloat16", "named", "lod", "big"}
    assert all(np.array_equal(tensor.astype(np.float32), MATRIX) for tensor in tensors.values())


def test_what_we_write_is_a_plain_pickle_of_arrays(tmp_path):
    pdparams.write(tmp_path / "model.pdparams", {"kernel": MATRIX.T})
    assert np.array_equal(pickle.loads((tmp_path / "model.pdparams").read_bytes())["kernel"], MATRIX.T)


@pytest.mark.parametrize(
    ("kind", "head"), [("TokenClassification", "tagger"), ("SequenceClassification", "classifier")]
)
def test_the_class_says_which_head_it_is(tmp_path, kind, head):
    folder = copy_of("paddle-old-config", tmp_path)
    edit_json(folder / "model_config.json", init_class=f"BertFor{kind}", pool_act="linear", type_vocab_size=16)
    checkpoint = read_checkpoint(str(folder))
    assert checkpoint.params["heads"].keys() == {head, "pooler"}
    assert (checkpoint.config.pooler_activation, checkpoint.config.type_vocab_size) == ("none", 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "ernie_m"}, "is a ernie_m"),
        ({"task_id": 3}, "task_id is 3"),
        ({"use_task_id": False}, "no place for the encoder tensors"),
        ({"fuse": True}, "fuse is True"),
    ],
)
def test_other_models_are_refused(tmp_path, changes, message):
    folder = copy_of("ernie", tmp_path)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(BertjaxError, match=message):
        read_checkpoint(str(folder))


def test_ernie_embeds_the_padding_id_as_zeros():
    words = read_checkpoint(str(REFERENCE / "ernie/model")).params["encoder"]["embeddings"]["words"]
    assert not words[0].any() and words[1].all()
