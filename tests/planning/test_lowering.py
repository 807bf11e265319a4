"""The reference steps do the work that the compiler's estimates were made on, and no operation comes or goes unseen."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest

from tests.support import census
from tests.support.helpers import ROOT
from tests.support.lowering import work_of

reference_step = functools.cache(census.reference_step)


@pytest.mark.parametrize("length", [128, 512])
def test_the_reference_step_lowers_to_the_released_work(length):
    """The file is what c5ddc48 lowers. Change it only beside a new estimate from `bertjax plan`."""
    released = json.loads((ROOT / "tests/planning/reference_work.json").read_text())[str(length)]
    assert work_of(reference_step(f"reference_{length}")) == released


@pytest.mark.skipif(
    f"jax=={jax.__version__}\n" not in (ROOT / ".ci/constraints.txt").read_text(),
    reason="the census is of the JAX that CI pins",
)
@pytest.mark.parametrize(
    "name",
    [
        "reference_128",
        "reference_512",
        pytest.param("reference_2048", marks=pytest.mark.slow),
        pytest.param("reference_finetune", marks=pytest.mark.slow),
    ],
)
def test_the_reference_step_has_the_operations_of_its_census(name):
    recorded = set(census.path_of(name).read_text().splitlines())
    found = {census.HEADER, *census.census_of(reference_step(name))}
    changes = [f"{'+' if line in found else '-'} {line}" for line in sorted(recorded ^ found)]
    assert not changes, "\n".join(["if these changes are meant, run: python -m tests.support.census", *changes])


def test_a_census_sees_a_cheap_operation_and_a_lost_donation_but_not_dead_code():
    def census_of(function, donated=0):
        return census.census_of(jax.jit(function, donate_argnums=donated).trace(jax.ShapeDtypeStruct((4,), "float32")))

    plain = census_of(jnp.sin)
    assert plain == ["donated arguments: 1", "sine 4xf32 -> 4xf32: 1"]
    assert census_of(lambda x: (jnp.cos(x), jax.jit(jnp.sin)(x))[1]) == plain
    sine = jax.jit(jnp.sin)
    assert census_of(lambda x: sine(sine(x)))[1] == "sine 4xf32 -> 4xf32: 2"
    assert census_of(lambda x: -jnp.sin(x)) != plain and census_of(jnp.sin, donated=()) != plain
