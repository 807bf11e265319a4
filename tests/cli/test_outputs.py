"""No command writes over or among what it reads."""

import dataclasses
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.formats import guard
from tests.support.buckets import bucket  # noqa: F401
from tests.support.helpers import REFERENCE

REFUSED = "another of this command's files"


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REFERENCE / "hf-safetensors/model", "M")
    for folder in "data", "odd[1]", "adapter", "elsewhere":
        Path(folder).mkdir()
    for name in "a.csv", "data/b.csv", "odd[1]/c.csv", "labels.csv", "x.index", "run.toml":
        Path(name).write_text("" if name == "run.toml" else "text\nmy [MASK]\n")
    Path("adapter/adapter_config.json").write_text('{"base_model_name_or_path": "M"}')
    os.link("a.csv", "hard.csv")
    for link, target in ("soft.csv", "a.csv"), ("L", "M"), ("D", "data"), ("data/away", "../elsewhere"):
        Path(link).symlink_to(target)
    Path("dangling.csv").symlink_to("data/new.csv")


@pytest.mark.parametrize(
    "line",
    [
        "embed M a.csv -o a.csv",
        "embed M a.csv -o data/../a.csv",
        "embed M a.csv -o hard.csv",
        "embed M a.csv -o soft.csv",
        "embed M soft.csv -o a.csv",
        "embed M odd[1]/c.csv -o odd[1]/c.csv",
        "embed M a.csv -o M/model.safetensors",
        "embed M a.csv -o L/vectors.npy",
        "embed M a.csv -o M/",
        "embed M/model.safetensors a.csv -o M/vocab.txt",
        "embed adapter a.csv -o M/config.json",
        "embed M data/**/*.json -o data/vectors/",
        "predict M data/*.csv -o data/b.csv",
        "predict M data/*.csv -o data/new.csv",
        "predict M data/*.csv -o D/new.csv",
        "predict M data/*.csv -o dangling.csv",
        "predict M data/*/*.csv -o elsewhere/new.csv",
        "predict M **/*.csv -o not/there/yet.csv",
        "predict M data -o data/seq.jsonl",
        "predict M a.csv data.labels=labels.csv -o labels.csv",
        "predict tiny a.csv tokenizer.source=M -o M/answers.csv",
        "search M --corpus data/* --save-index data/new.index",
        "search M --index x.index --queries a.csv --run x.index",
        "search M --corpus a.csv --queries a.csv --run new --save-index new",
        "search tiny --corpus a.csv --queries a.csv --rerank M --run M/config.json",
        "mine M data/*.csv -o data/mined.csv",
        "mine M a.csv --corpus data/b.csv --qrels labels.csv -o labels.csv",
        "export M M --format onnx --force",
        "export L M/ --format hf --force",
        "export adapter M --format hf --force",
        "convert M L --to tf1 --force",
        "convert M/model.safetensors M --force",
        "prepare data/**/* -o data/shards --tokenizer M",
        "prepare a.csv -o M --tokenizer M task=classify",
        "plan run.toml --tpu v5e-4 --hlo run.toml",
        "train task=classify model=M data.train=a.csv output=M",
        "train task=classify model=M data.train=data/*.jsonl output=data",
    ],
)
def test_an_output_among_the_inputs_is_refused_and_nothing_changes(cli, line):
    before = snapshot()
    assert REFUSED in cli(*shlex.split(line)).error
    assert snapshot() == before


@pytest.mark.parametrize(("descriptor", "words"), [(0, ["-", "-o", "a.csv"]), (1, ["*.csv"])])
def test_a_file_that_the_shell_opened_counts(cli, descriptor, words):
    original = os.dup(descriptor)
    with Path("a.csv").open("a+") as file:
        os.dup2(file.fileno(), descriptor)
        try:
            ran = cli("predict", "M", *words)
        finally:
            os.dup2(original, descriptor)
            os.close(original)
    assert REFUSED in ran.error


def test_outputs_that_are_merely_near_the_inputs_are_written(cli, monkeypatch):
    assert cli("convert", "M", "M/native").code == 0
    monkeypatch.chdir("M")
    for _ in "new", "replaced":
        assert cli("embed", ".", "../data/*.csv", "-o", "vectors.npy").code == 0
    assert cli("embed", ".", "../odd[1]/c.csv", "-o", "../odd1/c.csv").code == 0
    assert np.load("vectors.npy").shape == (1, 16)
    assert REFUSED in cli("embed", ".", "../a.csv", "-o", "vocab.txt").error


def test_answers_go_into_a_pipe_of_any_name(cli):
    reader, writer = os.pipe()
    assert cli("predict", "M", "a.csv", "-o", f"/dev/fd/{writer}").code == 0
    os.close(writer)
    with os.fdopen(reader) as answers:
        assert answers.read().startswith('{"masks": ')


def test_int8_is_not_written_without_the_scales_that_an_inner_product_needs(cli):
    model = bertjax.load("M")
    dataclasses.replace(model, pooling=dataclasses.replace(model.pooling, similarity="dot")).save("dot")
    assert "end the name after -o with /" in cli("embed", "dot", "a.csv", "--precision=int8", "-o", "out.npy").error
    assert cli("embed", "dot", "a.csv", "--precision=int8", "-o", "out/").code == 0


def test_the_guard_holds_in_a_bucket(cli, bucket):  # noqa: F811
    assert cli("convert", "M", "gs://b/run[12]").code == 0
    assert REFUSED in cli("convert", "gs://b/run[12]", "gs://b/run[12]/", "--force").error
    assert cli("convert", "gs://b/run[12]", "gs://b/run1").code == 0
    assert REFUSED in cli("predict", "M", "gs://b/in/*.csv", "-o", "gs://b/in/answers.csv").error


def test_the_python_calls_are_guarded_too(monkeypatch):
    model, before = dataclasses.replace(bertjax.load(".", subfolder="M"), max_length=8), snapshot()
    with pytest.raises(BertjaxError, match=REFUSED):
        bertjax.convert("M", "L", "tf1", force=True)
    with monkeypatch.context() as patch, pytest.raises(BertjaxError, match=REFUSED):
        patch.chdir("data")
        model.export("../M", "onnx", force=True)
    assert snapshot() == before


def test_a_name_on_the_hub_protects_no_folder():
    assert guard.model("bert-base-uncased") == []
