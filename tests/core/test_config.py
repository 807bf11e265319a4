import re
from pathlib import Path

import numpy as np
import pytest

from bertjax import BertjaxError, ModelConfig
from bertjax.base.settings import Typed
from bertjax.core.run_config import ArchitectureOverrides, read_run_config
from tests.support.helpers import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert read_run_config(path).output == f"runs/{path.stem}"


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("train.learning_rat", "train.learning_rate"),
        ("batch_size", "train.batch_size"),
        ("train.max_length", "data.max_length"),
    ],
)
def test_unknown_key_suggests_the_nearest(key, nearest):
    with pytest.raises(BertjaxError, match=f"unknown key '{key}'; did you mean '{nearest}'"):
        read_run_config({key: 1})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train.batch_size", 0),
        ("train.batch_size", 2.5),
        ("train.batch_size", True),
        ("train.learning_rate", float("nan")),
        ("train.learning_rate", Typed("fast")),
        ("train.dropout", 1.0),
        ("train.seed", -1),
        ("train.optimizer", "sgd"),
        ("data.pack", "no"),
        ("data.train", [1]),
    ],
)
def test_bad_value_names_its_key(key, value):
    with pytest.raises(BertjaxError, match=f"{key} must be"):
        read_run_config({key: value})


def test_command_line_values_take_their_keys_type():
    typed = {
        "output": "2024",
        "data.label": "true",
        "train.steps": "1e3",
        "train.warmup": ".2",
        "data.train": '["a", "b"]',
    }
    run = read_run_config(None, {key: Typed(value) for key, value in typed.items()})
    assert (run.output, run.data.label, run.data.train) == ("2024", "true", ("a", "b"))
    assert (run.train.steps, run.train.warmup) == (1000, 0.2)


def test_python_values_may_be_nested_paths_or_numpy():
    run = read_run_config(
        {"data": {"train": Path("a.csv")}}, {"train": {"seed": np.int64(3), "warmup": np.float32(0.5)}}
    )
    assert (run.data.train, run.train.seed, run.train.warmup) == (("a.csv",), 3, 0.5)


def test_steps_override_replaces_epochs():
    train = read_run_config({"train.epochs": 2}, {"train.steps": 5}).train
    assert (train.epochs, train.steps) == (None, 5)
    with pytest.raises(BertjaxError, match="both set"):
        read_run_config({"train.epochs": 2, "train.steps": 5})


def test_toml_errors_name_the_file_and_line(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text('task = "classify"\nmodel = oops\n')
    with pytest.raises(BertjaxError, match=r"run\.toml: .*line 2"):
        read_run_config(path)
    path.write_bytes(b'\xef\xbb\xbftask = "classify"\r\n')
    assert read_run_config(path).task == "classify"


def test_every_model_setting_can_be_overridden():
    assert vars(ArchitectureOverrides()).keys() - {"pretraining_heads"} == vars(ModelConfig()).keys()


def test_the_reference_lists_every_key_and_no_other():
    documented = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    assert set(documented) == set(read_run_config().dotted())
