"""BERTJAX_TEST_KILLS=20 kills a single host that many times, and not three."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import bertjax
from tests.cluster.conftest import wait_for
from tests.cluster.test_hosts import LIGHT, steps_logged
from tests.support.helpers import logged, results

pytestmark = pytest.mark.cluster
KILLS = int(os.environ.get("BERTJAX_TEST_KILLS", 3))


def is_saving(output):
    """Whether Orbax has begun a checkpoint that has no marker yet."""
    folder = Path(output, "checkpoints")
    newest = folder / str(max((int(path.name) for path in folder.iterdir() if path.name.isdecimal()), default=0))
    return any(newest.glob("default*")) and not (newest / "checkpoint.json").exists()


def freeze_in_a_save(output, hosts, rng):
    while True:
        wait_for(lambda: is_saving(output), *hosts)
        time.sleep(rng.uniform(0, 0.1))
        hosts[0].send_signal(signal.SIGSTOP)
        os.waitpid(hosts[0].pid, os.WUNTRACED)
        if is_saving(output):
            return
        hosts[0].send_signal(signal.SIGCONT)


@pytest.mark.parametrize(("count", "kills"), [(1, KILLS), (2, 1)])
def test_a_killed_run_ends_bit_identical(machines, pretraining, tmp_path, count, kills):
    output, rng = pretraining["output"], np.random.default_rng(kills)
    config = pretraining | {"train.steps": 20 * kills + 20, "train.checkpoint_every": 7, "train.eval_every": 10}
    config |= LIGHT if count > 1 else {}
    for host in machines.train(config | {"output": tmp_path / "whole"}, count):
        host.ends_with()

    for kill in range(kills):
        goal, hosts = steps_logged(output) + rng.integers(1, 14), machines.train(config, count)
        wait_for(lambda goal=goal: steps_logged(output) >= goal, *hosts)
        if kill % 2 == 0:
            freeze_in_a_save(output, hosts, rng)
        else:
            time.sleep(rng.uniform(0, 0.05))
        if kill == 0 and count == 1:
            with pytest.raises(bertjax.BertjaxError, match="another run is using"):
                bertjax.train(config)
        for host in hosts:
            host.kill()
        assert hosts[0].wait() == -signal.SIGKILL and hosts[-1].wait()
    for host in machines.train(config, count):
        host.ends_with()

    for name in "encoder.safetensors", "heads.safetensors":
        assert Path(output, "model", name).read_bytes() == (tmp_path / "whole/model" / name).read_bytes()
    resumed, whole = ([entry | {"tokens_per_second": 0} for entry in logged(at)] for at in (output, tmp_path / "whole"))
    assert resumed == whole and [entry["step"] for entry in resumed] == list(range(1, config["train.steps"] + 1))
    assert results(output)["eval"] == results(tmp_path / "whole")["eval"]
    assert not any("notice" in process.err for process in machines.started)
    assert len(list(Path(output).glob("checkpoints/[0-9]*"))) == 2
