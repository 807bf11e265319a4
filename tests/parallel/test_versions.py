import shlex
from unittest import mock

import jax
import pytest

import bertjax
from bertjax.base.notices import one_call
from bertjax.parallel import versions
from tests.support.helpers import ROOT
from tests.support.packages import install


@pytest.mark.parametrize(
    ("jax", "libtpu", "required", "is_newer"),
    [
        ("0.7.2", "0.0.21.1", "libtpu==0.0.23", False),  # Colab's
        ("0.10.2", "0.0.17", "libtpu==0.0.42.*", False),  # Kaggle's
        ("0.10.2", "0.0.9", "libtpu==0.0.42.*", False),
        ("0.10.2", "0.0.100", "libtpu==0.0.42.*", True),
    ],
)
def test_another_libtpu_than_jax_requires_is_a_problem(jax, libtpu, required, is_newer, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "before", jax=jax, libtpu=libtpu))
    problem = versions.version_problem()
    assert f"jax {jax} and libtpu {libtpu}" in problem and "\n" not in problem
    assert shlex.split(problem.split("`")[1]) == ["pip", "install", required]
    assert problem.rpartition("pip install ")[2].split() == versions.REQUIREMENTS
    assert versions.has_newer_libtpu() == is_newer

    advised = required.removeprefix("libtpu==").replace("*", "1")
    monkeypatch.syspath_prepend(install(tmp_path / "after", libtpu=advised))
    assert versions.version_problem() is None


@pytest.mark.parametrize(("jax", "libtpu"), [("0.10.2", "0.0.42.dev20260501+nightly"), ("0.0.1", "0.0.17")])
def test_a_nightly_build_and_a_jax_that_requires_nothing_are_let_through(jax, libtpu, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, jax=jax, libtpu=libtpu))
    assert versions.version_problem() is None


def test_the_requirement_is_read_from_the_jax_that_is_really_installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, libtpu="0.0.17"))
    assert f"jax {jax.__version__} and libtpu 0.0.17" in versions.version_problem()


def test_the_remedy_installs_what_ci_runs():
    assert set(versions.REQUIREMENTS) <= set((ROOT / ".ci/constraints.txt").read_text().split())


def test_a_tpu_hears_of_it_once_and_a_cpu_never(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(install(tmp_path, jax="0.7.2", libtpu="0.0.21.1"))
    bertjax.devices()
    assert not capsys.readouterr().err
    monkeypatch.setattr(jax, "devices", lambda: [mock.Mock(platform="tpu")])
    with one_call():
        assert bertjax.devices() and bertjax.devices("tpu")
    assert capsys.readouterr().err.count("pip install jax==") == 1
