"""What a folder declares is applied, and is still there after a conversion or an export."""

import dataclasses

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import pearsonr

import bertjax
from bertjax import BertjaxError
from bertjax.core.run_config import read_run_config
from bertjax.formats import targets
from bertjax.formats.detect import read_checkpoint
from bertjax.training.start import read_start
from tests.formats.samples import TARGETS, sample
from tests.support.adapters import as_if_trained
from tests.support.folders import (
    ADAPTER,
    CLASSIFIER,
    EMBEDDER,
    change_tensors,
    copy,
    list_modules,
    read_json,
    reranker,
    update_json,
)
from tests.support.helpers import REFERENCE, ROOT, assert_trees_close

MODERN, STORED = REFERENCE / "modern", ROOT / "tests/stored"
SIGMOID, IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"
QUERY, PASSAGES = "the key", ["the river", "a book"]
PAIRS = [(QUERY, passage) for passage in PASSAGES]


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """tests/interop runs the check, which starts a process."""
    monkeypatch.setattr("bertjax.formats.exports.export.check", lambda *_, **__: "Not checked")
    monkeypatch.setattr("bertjax.formats.adapter_base._notes", lambda: tmp_path / "cache")


def through_native_and_hf(source, folder):
    bertjax.convert(source, folder / "native")
    bertjax.convert(folder / "native", folder / "hf", to="hf")
    return folder / "hf"


def with_similarity(folder, name):
    list_modules(copy(EMBEDDER, folder), "Transformer", "Pooling")
    update_json(
        folder / "config_sentence_transformers.json", similarity_fn_name=name, prompts={}, default_prompt_name=None
    )
    return folder


def scores(answers):
    return [answer["score"] for answer in answers]


def test_search_scores_by_the_declared_inner_product(tmp_path, cli):
    folder = through_native_and_hf(with_similarity(tmp_path / "source", "dot"), tmp_path)
    assert read_json(folder / "config_sentence_transformers.json")["similarity_fn_name"] == "dot"
    model = bertjax.load(folder)
    query, passage = model.embed([QUERY, PASSAGES[0]])
    assert scores(bertjax.SearchIndex(model, PASSAGES[:1]).search(QUERY)[0]) == pytest.approx([query @ passage], 1e-4)
    assert scores(bertjax.SearchIndex(model, PASSAGES[:1], similarity="cosine").search(QUERY)[0])[0] < 1.01


def test_pairs_are_scored_by_the_declared_distance_and_search_refuses_it(tmp_path):
    model = bertjax.load(with_similarity(tmp_path, "manhattan"), {"task": "embed"})
    pairs = [*PAIRS, ("the soup", "the tide")]
    first, second = (model.embed(texts) for texts in zip(*pairs, strict=True))
    expected = -np.abs(first - second).sum(1)
    assert scores(model.predict(pairs)) == pytest.approx(expected, 1e-4)
    rows = [{"text": a, "text_pair": b, "score": score} for (a, b), score in zip(pairs, (1, 3, 2), strict=True)]
    assert model.evaluate(rows)["pearson"] == pytest.approx(pearsonr(expected, (1, 3, 2))[0], abs=1e-3)
    with pytest.raises(BertjaxError, match=r'manhattan distance.* similarity="cosine"'):
        bertjax.SearchIndex(model)
    assert len(bertjax.SearchIndex(model, similarity="cosine")) == 0


def test_training_cosines_makes_the_similarity_the_cosine(tmp_path, capsys):
    run = {"task": "embed", "model": with_similarity(tmp_path, "dot"), "data.train": [("a", "b"), ("c", "d")]}
    assert read_start(read_run_config(run)).checkpoint.pooling.similarity == "cosine"
    assert "cosine, and not dot" in capsys.readouterr().err


def test_a_cross_encoders_prompt_and_activation(tmp_path):
    folder = reranker(tmp_path / "source")
    logits = scores(bertjax.load(folder).predict([("question: " + QUERY, passage) for passage in PASSAGES]))
    list_modules(folder, "Transformer")
    declared = {"prompts": {"ask": "question: "}, "default_prompt_name": "ask", "activation_fn": SIGMOID}
    update_json(folder / "config_sentence_transformers.json", model_type="CrossEncoder", **declared)
    model = bertjax.load(through_native_and_hf(folder, tmp_path))
    assert scores(model.predict(PAIRS)) == pytest.approx(expit(logits), abs=1e-5)
    assert scores(model.rerank(QUERY, PASSAGES)) == pytest.approx(sorted(expit(logits))[::-1], abs=1e-5)
    hits = bertjax.SearchIndex(EMBEDDER, PASSAGES).search(QUERY, rerank=model)[0]
    assert scores(hits) == pytest.approx(sorted(expit(logits))[::-1], abs=1e-5)

    def start(task):
        return read_start(
            read_run_config({"task": task, "model": folder, "data.train": [(*PAIRS[0], 1), (*PAIRS[1], 0)]})
        )

    assert (start("rerank").task.activation, start("regress").task.activation) == ("sigmoid", None)
    assert start("rerank").checkpoint.pooling.prompt == "ask"


@pytest.mark.parametrize("problem_type", [None, "regression"])
@pytest.mark.parametrize(
    "declared",
    [{}, {"sbert_ce_default_activation_function": IDENTITY}, {"sentence_transformers": {"activation_fn": IDENTITY}}],
)
def test_a_rerankers_scale_in_other_libraries_stays(tmp_path, declared, problem_type):
    source = reranker(tmp_path / "source", problem_type=problem_type, **declared)
    config = read_json(through_native_and_hf(source, tmp_path) / "config.json")
    assert config.get("problem_type") == problem_type
    assert config.get("sentence_transformers") == ({"activation_fn": IDENTITY} if declared else None)


TASKS = [
    ("multilabel", {"thresholds": [0.9, 0.1, 0.2], "windows": True, "alphabetical": True, "data.text": "body"}),
    ("classify", {"windows": True, "data.long_texts": "cut"}),
    ("regress", {"name": "rerank"}),
    ("tag", {"overlap": 3}),
    ("span", {"no_answer": True, "max_answer": 4}),
    ("none", {"name": "embed", "temperature": 0.5}),
]


@pytest.mark.parametrize(("kind", "fields"), TASKS)
def test_an_hf_export_is_loaded_with_its_task(tmp_path, kind, fields):
    checkpoint = sample(kind)
    targets.write(dataclasses.replace(checkpoint, task=(checkpoint.task or {}) | fields), tmp_path / "native", "native")
    model = bertjax.load(tmp_path / "native")
    model.export(tmp_path / "hf", "hf")
    assert bertjax.load(tmp_path / "hf").checkpoint().task == model.checkpoint().task
    assert fields.keys() <= model.checkpoint().task.keys()


@pytest.mark.parametrize("to", TARGETS)
def test_every_conversion_keeps_thresholds_and_pooling(tmp_path, to):
    bertjax.convert(STORED / "model_v2_thresholds", tmp_path / "cls")
    source = read_checkpoint(str(tmp_path / "cls"))
    source = dataclasses.replace(source, pooling=dataclasses.replace(source.pooling, mode="cls"))
    targets.write(source, tmp_path / "out", to)
    again = read_checkpoint(str(tmp_path / "out"))
    assert (again.task, again.pooling) == (source.task, source.pooling) and again.task["thresholds"]


def test_a_config_that_was_changed_since_the_export_wins(tmp_path, capsys):
    bertjax.load(CLASSIFIER, {"task": "multilabel", "multilabel.thresholds": [0.9, 0.1, 0.2]}).export(
        tmp_path / "hf", "hf"
    )
    update_json(tmp_path / "hf/config.json", id2label={"0": "a", "1": "b", "2": "c"})
    task = bertjax.load(tmp_path / "hf").task
    assert (task.labels, task.thresholds) == (("a", "b", "c"), (0.9, 0.1, 0.2))
    update_json(tmp_path / "hf/config.json", problem_type="single_label_classification", sentence_transformers=None)
    update_json(tmp_path / "hf/config.json", sbert_ce_default_activation_function=None)
    assert bertjax.load(tmp_path / "hf").task.name == "classify"
    assert "is of an earlier model" in capsys.readouterr().err


def test_an_adapter_goes_on_the_weights_beside_it(tmp_path):
    folder = copy(ADAPTER, copy(CLASSIFIER, tmp_path / "both"))
    update_json(folder / "adapter_config.json", base_model_name_or_path="acme/gone")
    assert_trees_close(read_checkpoint(str(folder)).params, read_checkpoint(str(ADAPTER)).params)
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(BertjaxError, match=r"for the model without it, name .*model\.safetensors"):
        read_checkpoint(str(folder))
    assert_trees_close(
        read_checkpoint(str(folder / "model.safetensors")).params, read_checkpoint(str(CLASSIFIER)).params
    )


def test_ernies_adapters_both_ways(tmp_path):
    base, adapter = copy(CLASSIFIER, tmp_path / "base"), copy(ADAPTER, tmp_path / "adapter")
    for folder, name in (base, "model.safetensors"), (adapter, "adapter_model.safetensors"):
        change_tensors(folder, lambda old: {key.replace("bert.", "ernie."): x for key, x in old.items()}, name)
    update_json(base / "config.json", model_type="ernie", architectures=["ErnieForSequenceClassification"])
    assert_trees_close(bertjax.load(adapter, base=base).params, read_checkpoint(str(ADAPTER)).params)
    run = {"task": "classify", "model": base, "data.train": [("a", "b"), ("c", "d")], "lora.rank": 2}
    setup = read_start(read_run_config(run))
    model = setup.model(as_if_trained(setup))
    model.save(tmp_path / "tuned")
    bertjax.load(tmp_path / "tuned").export(tmp_path / "peft", "peft")
    assert all(name.startswith("ernie.") for name in read_json(tmp_path / "peft/adapter_config.json")["target_modules"])
    assert_trees_close(bertjax.load(tmp_path / "peft").params, model.params, atol=1e-6)


def test_nomic_reads_as_far_as_n_positions(tmp_path):
    source = copy(MODERN / "nomic-bert-mlm/model", tmp_path / "source")
    update_json(source / "config.json", max_position_embeddings=16, n_positions=64)
    assert (
        read_checkpoint(str(source)).limit == read_checkpoint(str(through_native_and_hf(source, tmp_path))).limit == 64
    )


# The fields of TEI's structs that have no default.
SIZES = "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size max_position_embeddings"
TEI_FIELDS = {
    "modernbert-mlm": f"""{SIZES} hidden_activation initializer_range initializer_cutoff_factor norm_eps norm_bias
        pad_token_id eos_token_id bos_token_id cls_token_id sep_token_id global_rope_theta local_rope_theta
        attention_bias attention_dropout global_attn_every_n_layers local_attention classifier_activation""",
    "mpnet-classifier": f"""{SIZES} hidden_act hidden_dropout_prob attention_probs_dropout_prob initializer_range
        layer_norm_eps relative_attention_num_buckets""",
    "deberta-v3-classifier": f"""{SIZES} hidden_act type_vocab_size initializer_range layer_norm_eps relative_attention
        max_relative_positions position_biased_input pos_att_type""",
    "nomic-bert-mlm": """prenorm rotary_emb_fraction qkv_proj_bias rotary_emb_base rotary_emb_interleaved mlp_fc1_bias
        mlp_fc2_bias n_embd n_head n_inner n_layer n_positions activation_function vocab_size type_vocab_size
        layer_norm_epsilon""",
}


@pytest.mark.parametrize("case", TEI_FIELDS)
def test_a_config_has_what_tei_requires(tmp_path, case):
    bertjax.convert(MODERN / case / "model", tmp_path / "hf", to="hf")
    config = read_json(tmp_path / "hf/config.json")
    assert [key for key in TEI_FIELDS[case].split() if config.get(key) is None] == []
