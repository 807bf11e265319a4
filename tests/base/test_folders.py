import itertools
import os
import shutil
import stat
import threading
from pathlib import Path

import pytest

from bertjax import BertjaxError
from bertjax.base import lease, storage
from bertjax.base.folders import read_one_model, staged_folder
from bertjax.formats import native, targets
from bertjax.formats.detect import read_checkpoint
from tests.formats.samples import sample
from tests.support.buckets import bucket  # noqa: F401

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


def save(folder, content):
    with staged_folder(folder, ("config.json", "*.bin")) as draft:
        for name in "config.json", "weights.bin":
            (draft / name).write_text(content)


def test_a_replaced_model_keeps_the_modes_of_its_files(tmp_path):
    save(tmp_path, "old")
    (tmp_path / "weights.bin").chmod(0o600)
    save(tmp_path, "new")
    assert stat.S_IMODE((tmp_path / "weights.bin").stat().st_mode) == 0o600


def test_force_spares_the_users_files_that_are_named_like_a_models(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(BertjaxError, match=r"has no model to replace, so its 'config\.json'.*move them away"):
        targets.write(NEW, tmp_path, "native", force=True)
    mine = {"release/notes": b"mine", "checkpoint/weights": b"mine"}
    for name, content in mine.items():
        storage.write_bytes(tmp_path / name, content)
    (tmp_path / "config.json").rename(tmp_path / "settings.json")
    for to in "megatron", "native":
        targets.write(NEW, tmp_path, to, force=True)
    assert mine.items() < snapshot(tmp_path).items() and storage.names_in(tmp_path / "release") == ["notes"]


def test_a_save_on_a_disk_waits_for_a_reader(tmp_path):
    save(tmp_path, "old")
    writer = threading.Thread(target=save, args=(tmp_path, "new"))

    def read(folder):
        config = (folder / "config.json").read_text()
        writer.start()
        writer.join(0.3)
        return config, (folder / "weights.bin").read_text()

    assert read_one_model(tmp_path, read) == ("old", "old")
    writer.join()
    assert (tmp_path / "weights.bin").read_text() == "new"


@pytest.mark.parametrize("to", ["native", "hf"])
def test_a_load_from_a_bucket_starts_again_if_a_save_comes_between(bucket, monkeypatch, to):  # noqa: F811
    folder, reads = storage.as_path("gs://b/model"), itertools.count()
    targets.write(OLD, folder, to)

    def save_once(action, key):
        if action == "read" and next(reads) == 1:
            targets.write(NEW, folder, to, force=True)

    monkeypatch.setattr(bucket, "before", staticmethod(save_once))
    found = read_checkpoint(str(folder))
    assert (found.heads, found.task) == (NEW.heads, NEW.task)


def test_a_bucket_has_one_whole_model_between_any_two_requests(bucket, monkeypatch):  # noqa: F811
    folder, moments, found = storage.as_path("gs://b/run[12]"), [], []
    targets.write(OLD, storage.as_path("gs://b/run1"), "hf")
    targets.write(OLD, folder, "hf")
    storage.write_bytes(folder / "notes.txt", b"mine")
    before = {key: content for key, (content, _) in bucket.objects.items()}
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "before", staticmethod(lambda *_: moments.append(dict(bucket.objects))))
        targets.write(NEW, folder, "native", force=True)
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0)
    for objects in moments[::2]:  # each is what a kill would leave
        bucket.objects = objects
        found.append(read_checkpoint(str(folder)).heads)
        targets.write(OLD, folder, "hf", force=True)
        assert {key: content for key, (content, _) in bucket.objects.items()} == before
    assert [heads for heads, _ in itertools.groupby(found)] == [OLD.heads, NEW.heads]
