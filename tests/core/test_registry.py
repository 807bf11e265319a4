import sys

import pytest

import bertjax
from bertjax.core import registry
from bertjax.core.run_config import read_run_config

SECTION = """
import dataclasses

@dataclasses.dataclass(frozen=True)
class Keys:
    margin: float = 0.5
"""
TASK = """
import dataclasses
from bertjax.tasks.regress import Regress

@dataclasses.dataclass(frozen=True)
class Lazy(Regress):
    name = "lazy"
"""


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "TASKS", dict(registry.TASKS))
    monkeypatch.setattr(registry, "_SECTIONS", dict(registry._SECTIONS))
    (tmp_path / "lazy_keys.py").write_text(SECTION)
    (tmp_path / "lazy_task.py").write_text(TASK)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in "lazy_keys", "lazy_task":
        sys.modules.pop(name, None)


def test_a_config_is_read_without_importing_a_task_that_is_registered_by_its_path():
    bertjax.register_task("lazy_task:Lazy", name="lazy", sections={"lazy": "lazy_keys:Keys"})
    assert read_run_config({"task": "lazy", "lazy.margin": 2}).lazy.margin == 2
    assert "lazy_task" not in sys.modules
    assert registry.find_task("lazy").__name__ == "Lazy"
    assert read_run_config({"task": "lazy_task:Lazy"}).lazy.margin == 0.5


@pytest.mark.parametrize(
    ("path", "arguments", "problem"),
    [
        ("lazy_task:Lazy", {}, "with its name"),
        ("lazy_task:Lazy", {"name": "rerank"}, "a task of bertjax's own"),
        ("lazy_task:Lazy", {"name": "mine"}, "registered as 'mine', but its name is 'lazy'"),
        ("lazy_task:Missing", {"name": "mine"}, "cannot import the task"),
        ("lazy_task:Lazy", {"name": "mine", "sections": {"train": "lazy_keys:Keys"}}, r"\[train\], which every config"),
    ],
)
def test_a_wrong_registration_is_refused(path, arguments, problem):
    with pytest.raises(bertjax.BertjaxError, match=problem):
        bertjax.register_task(path, **arguments)
        read_run_config({"task": "mine"})
