import dataclasses
import json

import jax
import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError, nn
from bertjax.core.schema import POOLER, flatten, schema
from bertjax.nn.bert import Bert
from tests.support.helpers import REFERENCE, TINY, random_params

CASES = json.loads((REFERENCE / "paddle-layers/cases.json").read_text())
ARRAYS = np.load(REFERENCE / "paddle-layers/expected.npz")
IMAGES = np.random.default_rng(0).normal(size=(8, 4, 5, 5)).astype(np.float32)


def cases(layer):
    return pytest.mark.parametrize("case", [c for c in CASES if c["layer"] == layer], ids=lambda case: case["name"])


def unpack(case):
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in case["args"].items()}
    arguments.pop("num_channels", None)  # Flax reads it from the input
    return arguments, {key.partition(".")[2]: ARRAYS[key] for key in case["arrays"]}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@cases("Conv2D")
def test_conv2d(case):
    arguments, a = unpack(case)
    variables = {"params": {"kernel": a["weight"].transpose(2, 3, 1, 0), "bias": a["bias"]}}
    close(nn.Conv2D(**arguments).apply(variables, a["input"]), a["output"])
    channels_last = nn.Conv2D(**arguments, data_format="NHWC", act="relu")
    close(channels_last.apply(variables, a["input"].transpose(0, 2, 3, 1)), a["output"].transpose(0, 2, 3, 1).clip(0))


@cases("Pool2D")
def test_pool2d(case):
    arguments, a = unpack(case)
    actual = nn.Pool2D(**arguments).apply({}, a["input"])
    assert actual.shape == a["output"].shape
    rows = slice(-1 if "note" in case else None)
    close(actual[:, :, rows], a["output"][:, :, rows])


@cases("FC")
def test_fc(case):
    arguments, a = unpack(case)
    variables = {"params": {"kernel": a["weight"], "bias": a["bias"]}}
    close(nn.FC(**arguments).apply(variables, a["input"]), a["output"])
    close(nn.FC(**arguments, act="tanh").apply(variables, a["input"]), np.tanh(a["output"]))


@cases("BatchNorm")
def test_batch_norm(case):
    arguments, a = unpack(case)
    is_test = arguments.pop("is_test")
    variables = {
        "params": {"scale": a["weight"], "bias": a["bias"]},
        "batch_stats": {"mean": a["mean"], "var": a["variance"]},
    }
    output, updated = nn.BatchNorm(**arguments).apply(variables, a["input"], is_test, mutable="batch_stats")
    close(output, a["output"])
    close(updated["batch_stats"]["mean"], a["new_mean"])
    close(updated["batch_stats"]["var"], a["new_variance"])
    if is_test:
        close(nn.BatchNorm(**arguments, use_global_stats=True, act="relu").apply(variables, a["input"]), output.clip(0))


def test_batch_norm_across_devices_equals_one_batch():
    variables = nn.BatchNorm().init(jax.random.key(0), IMAGES)
    expected, statistics = nn.BatchNorm().apply(variables, IMAGES, mutable="batch_stats")
    shared = nn.BatchNorm(axis_name="devices")
    run = jax.pmap(lambda x: shared.apply(variables, x, mutable="batch_stats"), "devices")
    actual, own = run(IMAGES.reshape(4, 2, 4, 5, 5))
    close(np.reshape(actual, IMAGES.shape), expected)
    close(np.asarray(own["batch_stats"]["var"])[3], statistics["batch_stats"]["var"])


def test_batch_norm_leaves_masked_rows_out():
    variables, mask = nn.BatchNorm().init(jax.random.key(0), IMAGES), (np.arange(8) < 3)[:, None, None, None]
    masked, _ = nn.BatchNorm().apply(variables, IMAGES, mask=mask, mutable="batch_stats")
    close(masked[:3], nn.BatchNorm().apply(variables, IMAGES[:3], mutable="batch_stats")[0])


@cases("Embedding")
def test_embedding(case):
    arguments, a = unpack(case)

    def look_up(table):
        return nn.Embedding(**arguments).apply({"params": {"embedding": table}}, a["input"])

    close(look_up(a["weight"]), a["output"])
    close(jax.grad(lambda table: look_up(table).sum())(a["weight"]), a["weight_grad_of_sum"])


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (nn.Conv2D(6, 3, groups=4), IMAGES, "groups is 4"),
        (nn.Conv2D(6, 3), IMAGES[0], "must be NCHW"),
        (nn.Conv2D(6, 3, act="rellu"), IMAGES, "did you mean 'relu'"),
        (nn.Pool2D(2, "mean"), IMAGES, "'max' or 'avg'"),
        (nn.Pool2D(6), IMAGES, "larger than"),
        (nn.Conv2D(6, 3, dilation=3), IMAGES, "larger than"),
        (nn.FC(3, num_flatten_dims=4), IMAGES, "num_flatten_dims is 4"),
        (nn.Embedding((7, 5), padding_idx=-8), np.array([1]), "padding_idx is -8"),
        (nn.Embedding((7, 5)), np.array([7]), "from 0 to 6"),
    ],
)
def test_mistakes_are_named(layer, x, message):
    with pytest.raises(BertjaxError, match=message):
        layer.init(jax.random.key(0), x)


def test_the_textcnn_is_a_convolution_over_each_sequence_alone():
    config = dataclasses.replace(TINY, pooler="textcnn", pooler_activation="none", cnn_filters=5, cnn_widths=(1, 4))
    params, ids = random_params(config, (POOLER,)), np.array([[2, 9, 11, 3, 20, 21]])
    outputs = bertjax.Model(config, params)(ids, attention_mask=[[1, 1, 1, 1, 0, 0]])
    head, tokens = params["heads"]["pooler"], np.pad(outputs.last_hidden_state[0, :4], [(0, 3), (0, 0)])
    peaks = [
        np.max([np.tensordot(tokens[at : at + width], conv["kernel"][0], 2) + conv["bias"] for at in range(4)], 0)
        for width, conv in ((1, head["conv_0"]), (4, head["conv_1"]))
    ]
    close(outputs.pooler_output[0], np.concatenate(peaks).clip(0) @ head["output"]["kernel"] + head["output"]["bias"])

    batch = bertjax.Batch(ids, 0 * ids, 0 * ids, 0 * ids + 1, np.zeros(1, int))
    made = jax.eval_shape(Bert(config, (POOLER,)).init, jax.random.key(0), batch)["params"]
    assert {name: x.shape for name, x in flatten(made).items()} == {
        name: spec.shape for name, spec in schema(config, (POOLER,)).items()
    }
