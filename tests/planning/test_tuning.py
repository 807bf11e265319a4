import tomllib
from unittest import mock

import pytest

from bertjax import BertjaxError, ModelConfig
from bertjax.core.run_config import read_run_config
from bertjax.parallel.mesh import make_mesh
from bertjax.planning import choices, report
from bertjax.planning.tuning import Search

NO_DROPOUT = ModelConfig().with_dropout(0.0)


class Machine:
    """A clock that only compiling and stepping move."""

    def __init__(self, step_seconds, compile_seconds=10):
        self.now, self.step_seconds, self.compile_seconds, self.counts = 0.0, step_seconds, compile_seconds, []

    def prepare(self, keys):
        self.now += self.compile_seconds

        def timer(steps):
            self.counts.append(steps)
            self.now += (seconds := steps * self.step_seconds(keys))
            return seconds

        return timer

    def tune(self, limit=1000, platform="cpu", length=128, choose=choices.for_training, config=NO_DROPOUT, **keys):
        with mock.patch.object(choices, "first_device", lambda _: mock.Mock(platform=platform)):
            start, options = choose(read_run_config(keys), make_mesh(), config, length)
            return Search(self.prepare, 20, limit, lambda: self.now).run(start, options)


def test_gains_add_up_and_the_output_is_a_config(tmp_path):
    def seconds(keys):
        gains = keys["compute.attention"] == "splash", keys["compute.attention_block"] == 256, keys["compute.scan"]
        return 1 - 0.1 * sum(gains) - 0.1 * (keys["train.sharding"] == "optimizer")

    tuned = Machine(seconds).tune(platform="tpu", length=2048)
    compute = {"attention": "splash", "attention_block": 256, "remat": True, "scan": True}
    assert tuned["speedup"] == pytest.approx(1 / 0.6)
    text = report.describe_tuning(tuned | {"infer": False, "devices": "4 x TPU"})
    assert tomllib.loads(text) == {"compute": compute, "train": {"sharding": "optimizer", "overlap": "default"}}
    (tmp_path / "run.toml").write_text(text)
    assert tuned["keys"].items() <= read_run_config(tmp_path / "run.toml").dotted().items()


@pytest.mark.parametrize(
    ("config", "length", "settings", "has_blocks"),
    [
        (
            ModelConfig(local_window=64, global_every=3).with_dropout(0.0),
            512,
            {"auto", "blocks", "splash", "xla"},
            False,
        ),
        (ModelConfig(), 128, {"auto", "blocks", "xla"}, False),  # splash has no dropout
        (NO_DROPOUT, 2048, {"auto", "splash", "xla"}, True),  # "auto" is the kernel by blocks
        (ModelConfig(num_heads=8), 128, {"auto"}, False),  # and here it is XLA's attention
    ],
)
def test_each_kernel_that_serves_is_tried_once(config, length, settings, has_blocks):
    trials = Machine(lambda keys: 1).tune(platform="tpu", length=length, config=config)["trials"]
    assert {trial["keys"]["compute.attention"] for trial in trials} == settings
    assert any(trial["keys"]["compute.attention_block"] for trial in trials) == has_blocks


def test_a_config_that_names_splash_is_compared_with_our_kernels():
    trials = Machine(lambda keys: 1).tune(platform="tpu", compute={"attention": "splash"})["trials"]
    assert {trial["keys"]["compute.attention"] for trial in trials} == {"pallas", "blocks", "splash", "xla"}


def test_overlap_is_tuned_on_a_tpu_and_flags_that_it_refuses_are_passed_over():
    speeds = {"default": 1, "all_gather": 0, "all_reduce": 0, "unfused": 2}
    tuned = Machine(lambda keys: 1 / speeds[keys["train.overlap"]]).tune(platform="tpu")
    assert tuned["keys"]["train.overlap"] == "unfused"
    assert {trial["keys"]["train.overlap"] for trial in tuned["trials"]} == set(speeds)
    assert "train.overlap" not in Machine(lambda keys: 1).tune(platform="gpu")["keys"]


def test_a_gain_within_the_noise_changes_nothing_and_no_setting_is_timed_twice():
    tuned = Machine(lambda keys: 0.99 if keys["compute.remat"] else 1).tune()
    assert (tuned["keys"]["compute.remat"], tuned["speedup"], len(tuned["trials"])) == (False, 1, 5)


def test_settings_that_fail_are_passed_over_even_the_configs_own():
    def seconds(keys):
        if not keys["compute.remat"]:
            raise RuntimeError("RESOURCE_EXHAUSTED: 20G of 16G\nand a long table")
        return 1 / (not keys["compute.scan"])

    tuned = Machine(seconds).tune()
    assert (tuned["keys"]["compute.remat"], tuned["keys"]["compute.scan"], tuned["speedup"]) == (True, False, None)
    text = report.describe_tuning(tuned | {"infer": False, "devices": "4 x cpu"})
    assert "out of memory: RESOURCE_EXHAUSTED: 20G of 16G\n" in text and "failed: division by zero" in text
    with pytest.raises(BertjaxError, match=r"no setting that was tried runs.*division by zero"):
        Machine(lambda keys: 1 / 0).tune()


def test_no_trial_starts_that_would_pass_the_limit():
    machine = Machine(lambda keys: 1, compile_seconds=30)
    tuned = machine.tune(limit=100)
    assert machine.counts == [1, 2] * 3 and tuned["seconds"] == machine.now == 99
    assert [trial["problem"] for trial in tuned["trials"][3:]] == ["not tried within the time limit"] * 2
    assert Machine(lambda keys: 1).tune(limit=1)["step_ms"] == 1000  # the config's own is always timed


def test_a_slow_setting_gets_one_step():
    machine = Machine(lambda keys: 100 if keys["compute.scan"] else 1)
    assert "too slow" in machine.tune()["trials"][-1]["problem"] and machine.now < 1000


def test_inference_tunes_its_calls_and_no_setting_of_training():
    tuned = Machine(lambda keys: 1 / keys["compute.tokens_per_call"]).tune(choose=choices.for_inference)
    assert tuned["keys"] == {"compute.attention": "auto", "compute.scan": False, "compute.tokens_per_call": 4096}


def test_pmap_has_no_sharding_to_choose():
    assert "train.sharding" not in Machine(lambda keys: 1).tune(train={"parallel": "pmap"})["keys"]


@pytest.mark.parametrize(
    "flags", ["--steps 0", "--time-limit 5", "--tune --time-limit 0", "--tune --time-limit nan", "--tune --profile"]
)
def test_flags_that_make_no_sense(cli, flags):
    assert [word for word in flags.split() if word.startswith("--")][-1] in cli("bench", *flags.split()).error


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--infer"]])
def test_real_trials(cli, classify, flags):
    keys = classify | {"train.shards": 1}
    [tuned] = cli("bench", keys, "--tune", "--steps", 2, "--json", *flags).lines
    assert len(tuned["trials"]) >= 3 and all(trial["step_ms"] > 0 for trial in tuned["trials"])
    assert tuned["step_ms"] <= tuned["trials"][0]["step_ms"]
