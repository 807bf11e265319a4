import itertools
import os
import shutil
from pathlib import Path

import pytest

from bertjax import BertjaxError
from bertjax.base.folders import staged_folder
from bertjax.formats import native, targets
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import sample

OLD, NEW = sample("none"), sample("classify")


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("to", ["native", "hf"])
def test_the_folder_and_the_users_files_stay_where_they_are(tmp_path, monkeypatch, to):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lost+found").mkdir()
    write = native.write if to == "native" else lambda model, folder: targets.write(model, folder, to, force=True)
    write(OLD, Path())
    (tmp_path / "model.safetensors.bak").write_text("mine")
    with (tmp_path / "log").open("w") as log:
        write(NEW, Path())
        log.write("later")
    assert Path.cwd() == tmp_path and read_checkpoint(".").heads == NEW.heads
    assert (Path("log").read_text(), Path("model.safetensors.bak").read_text()) == ("later", "mine")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("to", ["native", "hf"])
def test_a_failure_or_a_kill_at_any_rename_leaves_one_whole_model(tmp_path, monkeypatch, to):
    folder, replace = tmp_path / "model", os.replace
    targets.write(OLD, folder, "hf")
    before = snapshot(folder)
    for failing in itertools.count():
        calls, killed = itertools.count(), tmp_path / f"killed-{failing}"

        def fail_once(self, there, failing=failing, calls=calls, killed=killed):
            if next(calls) == failing:
                shutil.copytree(folder, killed)  # as a kill would leave it
                raise OSError(5, "Input/output error")
            replace(self, there)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", fail_once)
            try:
                targets.write(NEW, folder, to, force=True)
                break
            except BertjaxError:
                assert snapshot(folder) == before
        assert read_checkpoint(str(killed)).heads in (OLD.heads, NEW.heads)
        targets.write(OLD, killed, "hf", force=True)
        assert snapshot(killed) == before
    assert failing > 10 and read_checkpoint(str(folder)).heads == NEW.heads


def test_a_disk_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    with staged_folder(tmp_path, ()) as draft:
        (draft / "file").write_text("new")
    assert snapshot(tmp_path) == {"file": b"new"}
