"""The frameworks do not install side by side, so each runs in the Python that a variable names. See .ci/interop."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest


def start_peer(name, scratch):
    variable = f"BERTJAX_{name.upper()}_PYTHON"
    if variable not in os.environ:
        pytest.fail(f"set {variable} to a Python that has the framework, as .ci/interop does")
    command = [os.environ[variable], Path(__file__).with_name("peers") / f"{name}_peer.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(function, **arguments):
            def plain(value):
                return value.tolist() if isinstance(value, np.ndarray) else str(value)

            print(
                json.dumps([function, arguments, scratch / "result.npz"], default=plain), file=process.stdin, flush=True
            )
            while not (reply := process.stdout.readline()).startswith(("null", '"')):
                assert reply, f"the {name} peer stopped"
            assert json.loads(reply) is None, json.loads(reply)
            with np.load(scratch / "result.npz") as result:
                return dict(result)

        yield call


@pytest.fixture(scope="session")
def torch(tmp_path_factory):
    yield from start_peer("torch", tmp_path_factory.mktemp("torch"))


@pytest.fixture(scope="session")
def tensorflow(tmp_path_factory):
    yield from start_peer("tensorflow", tmp_path_factory.mktemp("tensorflow"))


@pytest.fixture(scope="session")
def paddle(tmp_path_factory):
    yield from start_peer("paddle", tmp_path_factory.mktemp("paddle"))
