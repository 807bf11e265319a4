import shutil

import pytest

from tests.compatibility.runs import STORED


@pytest.fixture
def among_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "inputs", tmp_path / "inputs"))
