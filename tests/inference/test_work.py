"""What inference does, counted: rows, casts, bytes fetched, and what runs beside what."""

import dataclasses
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from bertjax import BertjaxError, Head, Model, Record, Sequences
from bertjax.base.prefetch import map_ahead
from bertjax.core.run_config import ComputeConfig
from bertjax.core.schema import MASKED_LM, POOLER
from bertjax.core.task import Grid
from bertjax.core.tokenizer import Tokenizer
from bertjax.data.eval_batches import plan_eval_batches
from bertjax.inference import calling, predictor, programs
from bertjax.inference.predictor import Predictor
from bertjax.nn.bert import Bert
from bertjax.nn.compute import Compute
from bertjax.parallel.mesh import BY_ROWS, make_mesh
from bertjax.tasks.output import Output
from tests.support.helpers import TINY, TOKENIZER, featurizer, random_params, random_sequences

CONFIG = dataclasses.replace(TINY, num_layers=1, max_positions=256)
V5E_8 = Grid(8, 128, 8 * 8192)


def shapes_of(lengths, grid, packed=True):
    batches = list(plan_eval_batches(np.array(lengths), packed, grid))
    assert sorted(np.concatenate([indices for indices, _, _ in batches])) == list(range(len(lengths)))
    return [shape for _, _, shape in batches]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("longest", [512, 8192])
def test_one_long_text_takes_one_batch_of_long_rows(longest, packed):
    short = np.random.default_rng(0).integers(5, 40, 5000).tolist()
    first, *others = shapes_of([*short, longest], V5E_8, packed)
    assert first[:2] == (8, longest) and first.slots <= 32
    assert set(others) == set(shapes_of(short, V5E_8, packed))


def test_texts_of_every_length_take_few_shapes_and_fill_them():
    lengths = np.random.default_rng(0).lognormal(5, 1.5, 4000).clip(3, 8192).astype(int)
    shapes = shapes_of(lengths, Grid(1, 128, 8192))
    assert len(set(shapes)) <= 4 and lengths.sum() / sum(rows * length for rows, length, _ in shapes) > 0.9


@pytest.fixture
def calls(monkeypatch):
    made, start = [], Predictor.start

    def record(self, batch, places):
        made.append((batch, start(self, batch, places)))
        return made[-1][1]

    monkeypatch.setattr(Predictor, "start", record)
    return made


@pytest.mark.parametrize("reads_tokens", [False, True])
def test_rows_of_two_lengths_give_each_its_own_result_and_little_else_is_fetched(calls, monkeypatch, reads_tokens):
    monkeypatch.setattr(programs, "_FETCHED_WHOLE", 0)
    lengths = np.array([40, 3, 200, *[33, 35] * 22])
    ids = np.random.default_rng(0).integers(5, 37, lengths.sum(), np.int32)
    sequences = Sequences(ids, 0 * ids, lengths, reads_tokens=reads_tokens, packed=not reads_tokens)
    model = Model(CONFIG, random_params(CONFIG), TOKENIZER, compute=ComputeConfig(tokens_per_call=256))
    field = "last_hidden_state" if reads_tokens else "sentence_embedding"
    found = model.predictor(Output(field)).run(sequences).readout[field]

    alone = sequences.as_batch(200, slots=1)
    expected = np.asarray(getattr(model.apply(model.params, alone), field))
    np.testing.assert_allclose(found, expected[alone.sequence_ids > 0 if reads_tokens else alone.occupied], atol=1e-5)
    assert {batch.token_ids.shape for batch, _ in calls} == {(4, 256), (16, 64)}
    for batch, call in calls:
        by_device = ((batch.sequence_ids > 0) if reads_tokens else batch.occupied).reshape(4, -1).sum(1)
        assert call.readout[field].size // 16 <= 4 * 1.5 * max(by_device.max(), 4)


def test_a_readout_as_long_as_its_rows_is_padded_to_the_longest():
    joined = programs.concatenate([np.ones((1, 3)), np.ones((2, 2))])
    assert joined.tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 0]]


def test_no_call_rounds_a_matrix_and_the_results_are_the_same():
    heads = Head("classifier", 3), MASKED_LM, POOLER
    model = Model(CONFIG, random_params(CONFIG, heads), TOKENIZER, compute=ComputeConfig("bfloat16"))
    batch, _ = next(random_sequences(3).eval_batches(Grid()))
    run = jax.jit(lambda params: Bert(CONFIG, heads, Compute("bfloat16")).apply({"params": params}, batch))

    def casts(params):
        return re.findall(r"convert %\w+ : \(tensor<(\d+x\d+)xf32>\) -> tensor<\1xbf16>", run.lower(params).as_text())

    placed = model.predictor(Output("logits", heads)).params
    assert len(casts(model.params)) == 11 and sorted(casts(placed)) == ["2x16", "37x16", "64x16"]  # the tables
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, model.predictor(Output("logits", heads)).params, placed))
    assert jax.tree.all(jax.tree.map(np.array_equal, run(model._rounded_params), run(model.params)))


def test_plain_strings_skip_the_file_readers_and_give_the_same(monkeypatch):
    model, texts = Model(CONFIG, random_params(CONFIG), TOKENIZER), ["my card", "", " a\trefund\n"]
    as_read = model.tokenize(iter(texts))["input_ids"]
    with pytest.raises(BertjaxError, match=r"texts\[1\]"):
        model.embed(["my card", "\ud800"])
    monkeypatch.setattr("bertjax.inference.model.records_from", None)
    np.testing.assert_array_equal(model.tokenize(texts)["input_ids"], as_read)
    assert model.embed(texts).shape == (3, 16)


def test_a_traced_first_call_keeps_no_tracer():
    model = Model(CONFIG, jax.device_put(random_params(CONFIG)), compute=ComputeConfig("bfloat16"))
    jax.eval_shape(model, jnp.ones((1, 3), int))
    kernel = vars(model)["_rounded_params"]["encoder"]["layer_0"]["mlp"]["input"]["kernel"]
    assert np.asarray(kernel).dtype == jnp.bfloat16


def test_the_next_chunk_is_tokenized_while_this_one_runs_and_no_more_is_read(monkeypatch):
    monkeypatch.setattr(predictor, "_CHUNK_RECORDS", 1)
    running, tokenized = threading.Semaphore(0), threading.Semaphore(0)
    read = []

    class Waiting(Output):
        def featurize(self, records, featurizer):
            if records[0].origin:
                assert running.acquire(timeout=5)
                tokenized.release()
            return super().featurize(records, featurizer)

    class Device(Predictor):
        def run(self, dataset):
            running.release()
            assert dataset.records[0].origin == 3 or tokenized.acquire(timeout=5)
            return predictor.Results({"n": dataset.lengths}, {})

    def records():
        for index in range(4):
            read.append(threading.current_thread())
            yield Record("a " * index, None, index)

    answers = Device(Waiting("n"), featurizer(), random_params(CONFIG), None, None).predict(records())
    assert [(answer["n"], len(read)) for answer in answers] == [(2, 2), (3, 3), (4, 4), (5, 4)]
    assert set(read) == {threading.current_thread()}


@pytest.mark.parametrize("fails_in", ["reading", "working"])
def test_an_error_comes_after_the_results_before_it(fails_in):
    def checked(item, stage):
        if (item, stage) == (2, fails_in):
            raise BertjaxError(stage)
        return item

    results = map_ahead(lambda item: checked(item, "working"), (checked(item, "reading") for item in range(4)))
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(BertjaxError, match=fails_in):
        next(results)


def test_the_devices_have_two_more_batches_while_one_is_fetched(calls, monkeypatch):
    started, result = [], programs.Call.result
    monkeypatch.setattr(programs.Call, "result", lambda call: started.append(len(calls)) or result(call))
    Model(CONFIG, random_params(CONFIG), TOKENIZER, compute=ComputeConfig(tokens_per_call=256)).embed(["a " * 40] * 80)
    assert started == [3, 4, 5, 5, 5]


def test_texts_that_are_cut_are_tokenized_once_and_together():
    class Counting:
        def __getattr__(self, name):
            def call(*arguments, **options):
                if name.startswith("encode") and any(arguments[0]):
                    batches.append(len(arguments[0]))
                return getattr(TOKENIZER.backend, name)(*arguments, **options)

            return call

    batches = []
    texts = ["my card " * (10 + at) for at in range(15)] + ["my card " * (1000 + at) for at in range(20)]
    assert {len(one) for one in Tokenizer(Counting()).encode_batch(texts, 16)} == {16}
    assert batches == [15, 20]


def test_only_concrete_arrays_on_one_device_ask_for_the_kernel(monkeypatch):
    asked = []
    monkeypatch.setattr(calling, "choose_compute", lambda settings, *_, **__: asked.append(settings) or Compute())
    monkeypatch.setattr("bertjax.inference.model.forward", lambda *_: None)
    model, ids, mesh = Model(CONFIG, random_params(CONFIG)), np.ones((4, 100), np.int32), make_mesh()

    def attention(call, *arguments, **options):
        call(*arguments, **options)
        return asked.pop().attention

    assert attention(model, ids) == attention(model, jax.device_put(ids, jax.devices()[1])) == "auto"
    assert attention(model, jax.device_put(ids, NamedSharding(mesh, BY_ROWS))) == "xla"
    assert attention(jax.vmap(model), ids) == attention(jax.eval_shape, lambda: model(ids)) == "xla"
    assert attention(jax.jvp, lambda params: model.apply(params, {"input_ids": ids}), *[(model.params,)] * 2) == "xla"
    assert attention(model, ids[:, :20]) == attention(model, ids, output_attentions=True) == "xla"
    with jax.set_mesh(mesh):
        assert attention(model, ids) == "xla"


@pytest.mark.slow
def test_a_call_of_any_length_goes_through_the_kernel():
    config = dataclasses.replace(CONFIG, hidden_size=128, num_heads=2, max_positions=70)
    plain = Model(config, random_params(config))
    fused = dataclasses.replace(plain, compute=ComputeConfig(attention="pallas"))
    ids, mask = np.random.default_rng(0).integers(0, 37, (2, 70)), np.arange(70) >= [[0], [9]]
    assert "pallas_call" in str(jax.make_jaxpr(fused)(ids, mask))
    ours, theirs = (np.asarray(model(ids, mask).last_hidden_state)[mask] for model in (fused, plain))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
