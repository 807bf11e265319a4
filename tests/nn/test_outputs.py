"""`Outputs` as a pytree dataclass whose logits may be computed late."""

import dataclasses
import pickle

import jax
import pytest

from bertjax import Outputs
from bertjax.nn.outputs import Deferred


def test_outputs_are_a_frozen_pytree_keyed_by_attribute():
    outputs = jax.tree.map(lambda x: 2 * x, Outputs(1, logits=2, hidden_states=(3,), head_outputs={"score": 4}))
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(outputs)}
    assert leaves == {".last_hidden_state": 2, ".logits": 4, ".hidden_states[0]": 6, ".head_outputs['score']": 8}
    with pytest.raises(dataclasses.FrozenInstanceError):
        outputs.logits = 0


def test_deferred_logits_are_computed_once_and_not_by_replace():
    calls = []

    def compute():
        calls.append(None)
        return 7

    outputs = Outputs(1, logits=Deferred(compute))
    changed = outputs.replace(last_hidden_state=2)
    assert (outputs.last_hidden_state, changed.last_hidden_state, len(calls)) == (1, 2, 0)
    assert jax.tree.leaves(changed) == [2, 7]
    assert outputs.logits == dataclasses.asdict(outputs)["logits"] == pickle.loads(pickle.dumps(outputs)).logits == 7
    assert len(calls) == 1
