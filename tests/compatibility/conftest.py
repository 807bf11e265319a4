import shutil

import numpy as np
import pytest

from bertjax.data.sequences import Sequences
from tests.compatibility.runs import STORED


@pytest.fixture
def among_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "inputs", tmp_path / "inputs"))


@pytest.fixture
def released_order(monkeypatch):
    """Shuffle examples as the releases did, so that a resumed run can be compared with one of theirs."""

    def stream(self, seed, batch_size, steps, grid):
        def choose(step):
            epoch, index = divmod(step, self.steps_in(1, batch_size))
            order = np.random.default_rng([seed, epoch]).permutation(len(self))
            return order[index * batch_size : (index + 1) * batch_size]

        return self.stream_of(choose, batch_size, steps, grid)

    monkeypatch.setattr(Sequences, "stream", stream)
