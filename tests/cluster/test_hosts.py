import signal
from pathlib import Path

import numpy as np
import pytest

import bertjax
from tests.cluster.conftest import wait_for
from tests.support.corpora import write_documents
from tests.support.helpers import assert_trees_close, logged, results, write_labelled

pytestmark = pytest.mark.cluster
# Adam's usual epsilon would blow up the rounding of sums that are taken in another order.
COMPARABLE = {"train.dropout": 0, "train.epsilon": 1e-3}
LIGHT = {"architecture.num_layers": 0}  # whose word table and heads are still sharded


def steps_logged(output):
    path = Path(output, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def assert_same_run(output, expected):
    assert [entry["step"] for entry in logged(output)] == [entry["step"] for entry in logged(expected)]
    np.testing.assert_allclose(*([entry["loss"] for entry in logged(at)] for at in (output, expected)), atol=2e-5)
    assert results(output)["eval"] == pytest.approx(results(expected)["eval"], abs=2e-5)
    assert_trees_close(*(bertjax.load(f"{at}/model").params for at in (output, expected)), atol=2e-5)


def test_two_hosts_of_two_devices_equal_one_of_four(machines, pretraining, classification, tmp_path):
    lone = {"data.eval": str(write_labelled(tmp_path / "one.csv", 1))}
    best = {"train.best_by": "loss", "train.patience": 1, "train.eval_every": 2}
    configs = [
        pretraining | {"train.sharding": "replicated"} | LIGHT,
        pretraining | {"train.sharding": "fsdp", "train.shards": 4, "train.accumulation": 2},
        classification | {"train.sharding": "replicated"} | lone,
        classification | {"train.sharding": "fsdp"} | best,
        pretraining | {"train.parallel": "pmap"},
    ]
    configs = [one | COMPARABLE | {"train.steps": 4, "output": f"{tmp_path}/{at}"} for at, one in enumerate(configs)]
    vectors = machines.train_each(*((config, config) for config in configs))
    assert "4 x cpu on 2 hosts" in machines.started[0].err and "devices:" not in machines.started[1].err
    for config, *from_each_host in zip(configs, *vectors, strict=True):
        model = bertjax.train(config, {"output": f"{config['output']}-alone"})
        assert_same_run(config["output"], f"{config['output']}-alone")
        shares = [results(config["output"] + ending)["train"]["real_token_share"] for ending in ("", "-alone")]
        assert shares[0] == shares[1]
        np.testing.assert_allclose(from_each_host, model.embed(["where is my card"] * 2), atol=1e-4)
    assert [results(config["output"])["eval"]["examples"] for config in configs[2:4]] == [1, 13]


def test_a_callback_on_one_host_stops_them_all(machines, classification):
    config = classification | LIGHT | {"train.steps": 50}
    first, second = machines.train_each((config, config | {"stop_at": 3}))
    assert results(config["output"])["train"]["steps"] == 3 and first == second


def test_hosts_that_disagree_all_say_so_before_the_first_step(machines, pretraining, tmp_path):
    differences = {
        "is not the folder that host 0 writes to": {"output": str(tmp_path / "private")},
        "differ in 'train.learning_rate'": {"train.learning_rate": 1},
        "differ in 'data.train'": {"data.train": str(write_documents(tmp_path / "other.txt", 60, 5))},
        "absent.txt does not exist": {"data.eval": str(tmp_path / "absent.txt")},
    }
    for errors in machines.train_each(*((pretraining, pretraining | own) for own in differences.values())):
        for expected, error in zip(differences, errors, strict=True):
            assert expected in error
    assert not steps_logged(pretraining["output"])


def test_a_run_moves_from_two_hosts_to_one_and_back_on_sigterm(machines, pretraining, tmp_path):
    """Every step has the loss of an uninterrupted run, so it had the same rows."""
    config = pretraining | COMPARABLE | LIGHT | {"train.steps": 60, "train.learning_rate": 1e-4}
    for count in 2, 1:
        goal, hosts = steps_logged(config["output"]) + 3, machines.train(config, count)
        wait_for(lambda goal=goal: steps_logged(config["output"]) >= goal, *hosts)
        hosts[-1].terminate()
        for host in hosts:
            host.ends_with(128 + signal.SIGTERM)
        assert f"with step {steps_logged(config['output'])} saved" in hosts[0].err
    stopped_at = steps_logged(config["output"])
    for host in machines.train(config, 2):
        host.ends_with()
    assert results(config["output"])["train"]["resumed_from"] == stopped_at
    bertjax.train(config, {"output": tmp_path / "whole"})
    assert_same_run(config["output"], tmp_path / "whole")


def test_sigterm_to_one_host_stops_an_evaluation_on_all(machines, pretraining, tmp_path):
    keys = {"data.eval": write_documents(tmp_path / "long.txt", 2000), "train.steps": 2}
    keys["data.eval"].write_text(keys["data.eval"].read_text() * 20)
    hosts = machines.train(pretraining | COMPARABLE | LIGHT | keys, 2)
    wait_for(lambda: steps_logged(pretraining["output"]), *hosts)
    hosts[1].terminate()
    for host in hosts:
        host.ends_with(128 + signal.SIGTERM)
    assert "with step 2 saved" in hosts[0].err and steps_logged(pretraining["output"]) == 1


@pytest.mark.parametrize(("victim", "how"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_when_a_host_dies_or_hangs_the_other_exits_and_says_why(machines, pretraining, victim, how):
    hosts = machines.train(pretraining | COMPARABLE | LIGHT | {"train.steps": 10**6, "cluster.timeout": 6}, 2)
    wait_for(lambda: steps_logged(pretraining["output"]), *hosts)
    hosts[victim].send_signal(how)
    assert hosts[1 - victim].wait(6 + 15) != 0
    assert any(words in hosts[1 - victim].err for words in ("lost another host", "another task died"))
