"""Real processes on loopback. Whatever could look for a cloud metadata server is pointed at a local one that counts."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from tests.support.corpora import write_documents
from tests.support.helpers import REFERENCE, ROOT, write_labelled
from tests.support.metadata_server import metadata_server

VOCAB = REFERENCE / "hf-safetensors/model/vocab.txt"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, *hosts, pause=0.005):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, [host.err for host in hosts]
        assert all(host.poll() is None for host in hosts) or condition(), [host.err for host in hosts]
        time.sleep(pause)


class Process(subprocess.Popen):
    def __init__(self, arguments, environment, log):
        self._log = log
        with log.with_suffix(".err").open("w") as err, log.with_suffix(".out").open("w") as out:
            super().__init__([sys.executable, *map(str, arguments)], env=environment, stdout=out, stderr=err)

    @property
    def err(self):
        return self._log.with_suffix(".err").read_text()

    def ends_with(self, code=0):
        """Gives its standard output."""
        assert self.wait(300) == code, self.err
        return self._log.with_suffix(".out").read_text()


class Machines:
    def __init__(self, folder, environment):
        self._folder, self.environment, self.started = folder, environment, []

    def python(self, *arguments, devices=1):
        environment = self.environment | {"JAX_NUM_CPU_DEVICES": str(devices)}
        self.started.append(Process(arguments, environment, self._folder / f"process-{len(self.started)}"))
        return self.started[-1]

    def cluster(self, hosts):
        """Each host's [cluster] keys."""
        shared = {"cluster.coordinator": f"127.0.0.1:{free_port()}", "cluster.processes": hosts}
        return [shared | {"cluster.process_id": host} for host in range(hosts)] if hosts > 1 else [{}]

    def train(self, config, hosts=1):
        """`python train.py` on hosts of two devices each."""
        commands = ([f"{key}={value}" for key, value in (config | own).items()] for own in self.cluster(hosts))
        return [self.python(ROOT / "train.py", *command, devices=2) for command in commands]

    def train_each(self, *runs):
        """Several runs in one pair of processes, which saves their start-up. A run is a config for each host.

        Gives each host's outcomes: an error's message, or predictions from its own devices alone.
        """
        hosts = [
            self.python("-m", "tests.cluster.train_each", json.dumps([run[host] | own for run in runs]), devices=2)
            for host, own in enumerate(self.cluster(2))
        ]
        return [json.loads(host.ends_with().splitlines()[-1]) for host in hosts]


@pytest.fixture
def machines(tmp_path):
    with metadata_server({}) as server:
        kept = ("PATH", "JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS", "TPU_SKIP_MDS_QUERY")
        environment = {name: os.environ[name] for name in kept} | {
            "HOME": str(tmp_path),  # which has no cloud credentials
            "PYTHONPATH": str(ROOT),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), server.address),
        }
        machines = Machines(tmp_path, environment)
        yield machines
        for process in machines.started:
            process.kill()
            process.wait()
        assert not server.asked


@pytest.fixture
def small(tmp_path):
    """A model that is just wide enough for its matrices to be sharded."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_layers": 1, "max_positions": 16}
    keys = {"batch_size": 8, "learning_rate": 1e-3, "log_every": 1}
    return {
        "model": "tiny",
        "output": str(tmp_path / "run"),
        "tokenizer.source": str(VOCAB),
        **{f"architecture.{key}": size for key, size in sizes.items()},
        **{f"train.{key}": value for key, value in keys.items()},
    }


@pytest.fixture
def pretraining(small, tmp_path):
    files = {
        "data.train": write_documents(tmp_path / "a.txt", 60),
        "data.eval": write_documents(tmp_path / "b.txt", 9, 1),
    }
    return small | {"task": "pretrain", "pretrain.next_sentence": True} | {key: str(at) for key, at in files.items()}


@pytest.fixture
def classification(small, tmp_path):
    files = {
        "data.train": write_labelled(tmp_path / "a.csv", 21),
        "data.eval": write_labelled(tmp_path / "b.csv", 13, 1),
    }
    return small | {"task": "classify"} | {key: str(at) for key, at in files.items()}
