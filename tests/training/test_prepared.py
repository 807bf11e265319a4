"""Fine-tuning from the shards that `bertjax prepare task=...` writes."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

import bertjax
from bertjax.core.run_config import read_run_config
from bertjax.core.task import Grid
from bertjax.data.example_shards import Shard
from bertjax.training import prepare_examples as preparing
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start
from tests.support.examples import write_examples
from tests.support.helpers import REFERENCE, ROOT, assert_trees_close, edit_json, results

MODEL, STORED = REFERENCE / "hf-safetensors/model", ROOT / "tests/stored"
KINDS = ["classify", "multilabel", "regress", "choice", "tag", "span", "embed", "embed_scored"]


@pytest.fixture
def prepare(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_RECORDS_A_SHARD", 10)
    monkeypatch.setattr(preparing, "_RECORDS_DEALT_AT_ONCE", 7)

    def run(kind, *more, count=45, name="a"):
        file, task = tmp_path / f"{name}.jsonl", f"task={kind.partition('_')[0]}"
        if not file.exists():
            write_examples(file, kind, count, seed=ord(name))
        return cli("prepare", file, "-o", tmp_path / name, "--tokenizer", MODEL, task, "--json", *more)

    return run


def data_of(kind, *sources, **keys):
    run = {"task": kind.partition("_")[0], "model": str(MODEL), "data.train": list(map(str, sources))}
    return read_train_data(read_start(read_run_config(run, keys)))


def sequences_in(batch):
    """Each as its tokens and its targets, less those that only number the examples."""
    targets = {name: x for name, x in batch.targets.items() if name not in ("example", "meaning", "links")}
    for row, slot in np.argwhere(np.asarray(batch.occupied)):
        own = batch.sequence_ids[row] == slot + 1
        values = {name: x[row][own] if name == "tag" else x[row, slot] for name, x in sorted(targets.items())}
        weights = {name: x[row, slot] for name, x in sorted(batch.weights.items()) if name != "tag"}
        yield repr((batch.token_ids[row][own].tolist(), batch.type_ids[row][own].tolist(), values, weights))


def an_epoch(data):
    steps = data.steps_in(1, 8)
    return list(map(data.stream(0, 8, steps, Grid(2)), range(steps)))


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_of_shards_has_what_an_epoch_of_the_file_has(prepare, tmp_path, kind):
    [counts] = prepare(kind).lines
    assert counts["examples"] == 45 and counts["shards"] == 5
    streamed, whole = (data_of(kind, tmp_path / name) for name in ("a", "a.jsonl"))
    found, expected = (Counter(one for x in an_epoch(data) for one in sequences_in(x)) for data in (streamed, whole))
    assert found == expected and streamed.summary() == whole.summary()


def test_groups_from_two_shards_stay_apart(prepare, tmp_path):
    prepare("embed")
    for batch in an_epoch(data_of("embed", tmp_path / "a")):
        assert set(Counter(batch.targets["example"][np.asarray(batch.occupied)].tolist()).values()) == {3}


@pytest.mark.parametrize("suffix", ["", ".jsonl"])
def test_a_batch_can_be_of_one_source(prepare, tmp_path, suffix):
    prepare("classify", count=21), prepare("classify", count=30, name="b")
    sources = [tmp_path / f"{name}{suffix}" for name in "ab"]
    own = [{one for x in an_epoch(data_of("classify", source)) for one in sequences_in(x)} for source in sources]
    for by_source in True, False:
        batches = an_epoch(data_of("classify", *sources, **{"train.batch_by_source": by_source}))
        assert all(any(set(sequences_in(batch)) <= source for source in own) for batch in batches) == by_source


def test_a_step_reads_only_the_shards_that_it_is_about_to_need(prepare, tmp_path, monkeypatch):
    prepare("classify", count=200)
    read, original = [], Shard.read
    monkeypatch.setattr(Shard, "read", lambda shard: read.append(shard.entry.file) or original(shard))
    data_of("classify", tmp_path / "a").stream(0, 4, 500, Grid())(333)
    assert 1 <= len(read) <= 3


@pytest.mark.slow
def test_a_run_on_shards_resumes_as_if_never_stopped(prepare, tmp_path):
    prepare("embed")
    run = {"task": "embed", "model": MODEL, "data.train": tmp_path / "a"}
    run |= {"train": {"steps": 8, "batch_size": 8, "log_every": 1, "learning_rate": 1e-3, "accumulation": 2}}
    whole = bertjax.train(run, {"output": tmp_path / "whole"})
    bertjax.train(run, {"output": tmp_path / "cut"}, callbacks=[lambda event: event.step == 3])
    resumed = bertjax.train(run, {"output": tmp_path / "cut"})
    assert results(tmp_path / "cut")["train"]["resumed_from"] == 3
    assert_trees_close(resumed.params, whole.params)


def test_a_second_preparation_is_refused_while_the_first_runs(prepare, monkeypatch):
    deal = preparing._deal

    def start_another(*arguments):
        monkeypatch.setattr(preparing, "_deal", deal)
        deal(*arguments)
        assert "another run is using" in prepare("classify").error

    monkeypatch.setattr(preparing, "_deal", start_another)
    assert prepare("classify").code == 0


def test_preparing_again_writes_only_what_is_missing(prepare, tmp_path):
    prepare("tag")
    before, kept = data_of("tag", tmp_path / "a").fingerprint(), (tmp_path / "a/00000.npz").stat().st_mtime_ns
    (tmp_path / "a/00003.npz").unlink()
    with pytest.raises(bertjax.BertjaxError, match=r"00003\.npz is missing"):
        data_of("tag", tmp_path / "a")
    prepare("tag")
    assert data_of("tag", tmp_path / "a").fingerprint() == before
    assert (tmp_path / "a/00000.npz").stat().st_mtime_ns == kept
    assert "other data.max_length" in prepare("tag", "data.max_length=10").error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task": "regress"}, "prepared for task=classify"),
        ({"data.max_length": 9}, "prepared with data.max_length"),
        ({"tokenizer.lowercase": False}, "prepared with tokenizer"),
        ({"data.eval_share": 0.2}, "cannot split"),
    ],
)
def test_shards_that_do_not_suit_the_run_are_refused(prepare, tmp_path, keys, message):
    prepare("classify")
    with pytest.raises(bertjax.BertjaxError, match=message):
        data_of("classify", tmp_path / "a", **keys)


def test_damage_is_named(prepare, tmp_path):
    prepare("classify")
    shutil.copy(tmp_path / "a/00001.npz", tmp_path / "a/00002.npz")
    with pytest.raises(bertjax.BertjaxError, match=r"00002\.npz is damaged"):
        an_epoch(data_of("classify", tmp_path / "a"))
    edit_json(tmp_path / "a/examples.json", version=2)
    with pytest.raises(bertjax.BertjaxError, match="version"):
        data_of("classify", tmp_path / "a")


def test_a_tagger_that_a_release_began_keeps_its_rule_for_words(prepare, tmp_path):
    roberta, manifest = ("--tokenizer", STORED / "model_v1_roberta"), tmp_path / "a/examples.json"
    prepare("tag", *roberta)
    stored = json.loads(manifest.read_text())
    assert stored["task"].pop("skips_lone_space") is stored["settings"].pop("tag.skips_lone_space") is False
    manifest.write_text(json.dumps(stored))
    run = read_run_config({"task": "tag", "model": str(roberta[1]), "data.train": str(tmp_path / "a")})
    for _ in "as released", "as finished today":
        start = read_start(run)
        assert start.task.skips_lone_space and len(read_train_data(start))
        (tmp_path / "a/00001.npz").unlink()
        assert prepare("tag", *roberta).code == 0


def test_version_1_opens():
    file = STORED / "inputs/classify.jsonl"
    found, expected = (an_epoch(data_of("classify", source)) for source in (STORED / "examples_v1", file))
    assert sorted(x for one in found for x in sequences_in(one)) == sorted(
        x for one in expected for x in sequences_in(one)
    )
    assert json.loads((STORED / "examples_v1/examples.json").read_text())["version"] == 1
