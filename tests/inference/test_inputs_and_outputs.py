import dataclasses
import pickle

import jax
import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError, Head, Model
from bertjax.core.schema import MASKED_LM, POOLER
from tests.support.helpers import REFERENCE, TINY, TOKENIZER, random_params

TEXTS = ["where is my card", ("my refund", "how do i reset my password"), "", "i can help"]
MODEL = Model(TINY, random_params(TINY, (POOLER, Head("classifier", 3))), TOKENIZER)


@pytest.mark.parametrize("family", ["bert", "roberta", "megatron-bert", "distilbert"])
def test_every_input_and_output_is_transformers(family):
    """tests/reference/layers/ABOUT.md says how Transformers' results were made."""
    folder = REFERENCE / "layers" / family
    model, expected = bertjax.load(folder), np.load(folder / "expected.npz")
    inputs = {name: expected[name] for name in ("attention_mask", "token_type_ids", "position_ids") if name in expected}
    real = expected["attention_mask"] == 1
    for given in "input_ids", "inputs_embeds":
        outputs = model(**inputs, **{given: expected[given]}, output_hidden_states=True, output_attentions=True)
        np.testing.assert_allclose(
            np.stack(outputs.hidden_states)[:, real], expected[f"{given}_hidden"][:, real], atol=1e-4
        )
        ours, theirs = (
            np.stack(x).swapaxes(2, 3)[:, real] for x in (outputs.attentions, expected[f"{given}_attentions"])
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
        assert np.array_equal(outputs.hidden_states[-1], outputs.last_hidden_state)


def test_one_row_of_positions_serves_all_and_may_pass_the_rows_length():
    ids, positions = np.array([[2, 9, 3], [2, 7, 3]]), np.array([20, 21, 31])
    moved = jax.tree.map(lambda x: x, MODEL.params)
    moved["encoder"]["embeddings"]["positions"] = np.resize(
        moved["encoder"]["embeddings"]["positions"][positions], (32, 16)
    )
    expected = MODEL.apply(moved, {"input_ids": ids}).logits
    for given in positions, positions[None]:
        np.testing.assert_allclose(MODEL(ids, position_ids=given).logits, expected, atol=1e-5)
    np.testing.assert_allclose(
        jax.vmap(MODEL, (0, None, None, None))(ids, None, None, positions).logits, expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either input_ids or inputs_embeds"),
        ({"input_ids": [[2]], "inputs_embeds": np.ones((1, 1, 16))}, "either input_ids or inputs_embeds"),
        ({"inputs_embeds": np.ones((1, 2, 8))}, "16 for each token"),
        ({"inputs_embeds": np.ones((1, 33, 16))}, "inputs_embeds has 33 tokens"),
        ({"input_ids": [[2, 3]], "position_ids": [[0, 32]]}, "position_ids holds 32"),
        ({"input_ids": [[2, 3]], "position_ids": [[0, 1, 2]]}, "position_ids has the shape"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(BertjaxError, match=message):
        MODEL(**arguments)


def test_a_key_that_the_model_does_not_read_is_named(capsys):
    with pytest.raises(BertjaxError, match="'attention_masks'; did you mean 'attention_mask'"):
        MODEL.apply(MODEL.params, {"input_ids": [[2, 3]], "attention_masks": [[1, 0]]})
    MODEL.apply(MODEL.params, {"input_ids": [[2, 3]], "segment_ids": [[0, 1]], "labels": [1]})
    assert "does not read the batch's 'segment_ids';" in capsys.readouterr().err


def test_tokenize_pads_with_the_pad_token():
    special = dataclasses.replace(TOKENIZER.special, pad="[MASK]")
    inputs = dataclasses.replace(MODEL, tokenizer=type(TOKENIZER)(TOKENIZER.backend, special)).tokenize(
        ["my", ("a", "i")]
    )
    my, a, i = map(TOKENIZER.id_of, ("my", "a", "i"))
    assert {name: array.tolist() for name, array in inputs.items()} == {
        "input_ids": [[2, my, 3, 4, 4], [2, a, 3, i, 3]],
        "attention_mask": [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]],
        "token_type_ids": [[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]],
    }


@pytest.mark.parametrize("shape", [{}, {"length": 12}, {"length": 16, "rows": 5}], ids=str)
def test_a_packed_batch_gives_each_text_its_own_result_in_order(shape):
    batch = MODEL.pack(TEXTS, {"label": [3, 2, 1, 0]}, **shape)
    packed = MODEL.apply(MODEL.params, batch).logits[batch.occupied]
    np.testing.assert_allclose(packed, MODEL(**MODEL.tokenize(TEXTS)).logits, atol=1e-5)
    assert batch.targets["label"][batch.occupied].tolist() == [3, 2, 1, 0]
    assert np.array_equal(batch.weights["label"], batch.occupied)
    assert batch.token_ids.shape == {0: (1, 128), 1: (3, 12), 2: (5, 16)}[len(shape)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": []}, "no texts"),
        ({"texts": TEXTS, "length": 8}, "lower max_length"),
        ({"texts": TEXTS, "length": 12, "rows": 2}, "need 3 rows"),
        ({"texts": TEXTS, "targets": {"label": [1]}}, "an entry for each text"),
        ({"texts": ["my"], "targets": {"label": ["card"]}}, "must be numbers"),
    ],
)
def test_what_cannot_be_packed_is_refused(arguments, message):
    with pytest.raises(BertjaxError, match=message):
        MODEL.pack(**arguments)


def test_masked_lm_logits_are_computed_only_when_they_are_read():
    config = dataclasses.replace(TINY, vocab_size=1009)
    model, ids = Model(config, random_params(config, (MASKED_LM,))), np.arange(21).reshape(3, 7)

    def logits_in_memory():
        return sum(array.shape == (3, 7, 1009) for array in jax.live_arrays())

    outputs = model(ids, output_hidden_states=True)
    assert len(outputs.hidden_states) == 3 and logits_in_memory() == 0
    assert jax.jit(lambda: outputs.logits.shape[0])() == 3  # which must leave no tracer behind
    assert outputs.logits is outputs.logits and logits_in_memory() == 1

    traced = jax.jit(model)(ids)
    for logits in (
        outputs.logits,
        jax.device_get(model(ids)).logits,
        pickle.loads(pickle.dumps(model(ids))).logits,
    ):
        np.testing.assert_allclose(logits, traced.logits, atol=1e-5)
    assert jax.tree.structure(model(ids)) == jax.tree.structure(traced)


def test_a_masked_lm_head_that_was_left_beside_a_classifier_does_not_run():
    outputs = Model(TINY, random_params(TINY, (POOLER, Head("classifier", 3), MASKED_LM)))([[2, 9, 3]])
    assert outputs.logits.shape == (1, 3) and outputs.head_outputs is None
