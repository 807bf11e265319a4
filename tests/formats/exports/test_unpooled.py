"""A graph leaves a prompt out of its pooling where the model does."""

import dataclasses

import jax.export
import numpy as np
import onnxruntime
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.formats.exports import writers
from tests.support.folders import EMBEDDER

TEXTS = ["the river and the key", ""]


def in_onnx(checkpoint, folder, inputs):
    writers.write_onnx(checkpoint, folder)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(["sentence_embedding"], {name: np.int64(rows) for name, rows in inputs.items()})[0]


def in_stablehlo(checkpoint, folder, inputs):
    writers.write_stablehlo(checkpoint, folder)
    program = jax.export.deserialize(bytearray((folder / "model.stablehlo").read_bytes()))
    return program.call(checkpoint.tensors, {name: np.int32(rows) for name, rows in inputs.items()})[
        "sentence_embedding"
    ]


@pytest.mark.parametrize(
    ("run", "mode"),
    [
        (in_onnx, "mean"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(in_onnx, "cls"), (in_onnx, "max"), (in_stablehlo, "mean")]
        ),
    ],
)
def test_each_prompt_gives_the_models_vectors(tmp_path, run, mode):
    model = bertjax.load(EMBEDDER, {"embed.pooling": mode})
    prompts = ["", *dict(model.pooling.prompts).values()]
    inputs = model.tokenize([prompt + text for prompt in prompts for text in TEXTS])
    expected = np.concatenate([model.embed(TEXTS, prompt=prompt) for prompt in prompts])
    assert not model.pooling.include_prompt
    np.testing.assert_allclose(run(model.checkpoint(), tmp_path, inputs), expected, atol=1e-4)


def test_a_prompt_that_runs_on_into_the_text_is_refused(tmp_path):
    model = bertjax.load(EMBEDDER)
    model = dataclasses.replace(model, pooling=dataclasses.replace(model.pooling, prompts=(("topic", "about"),)))
    with pytest.raises(BertjaxError, match=r"the prompt 'about' is not pooled.* as hf"):
        model.export(tmp_path / "onnx", "onnx")
