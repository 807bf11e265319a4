"""The one way to write a file, and to delete one."""

import os
import shutil
import stat

import pytest

from bertjax import BertjaxError
from bertjax.base import storage
from bertjax.base.drafts import remove_drafts
from bertjax.base.files import staged, write_file
from tests.support.buckets import bucket  # noqa: F401


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_a_link_to_it_stays_a_link(tmp_path, mode):
    (tmp_path / "file").write_text("old")
    (tmp_path / "file").chmod(mode)
    (tmp_path / "link").symlink_to("file")
    with staged(tmp_path / "link") as draft:
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700
        draft.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


def test_a_pipe_is_written_into_even_by_a_writer_that_seeks(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with staged(tmp_path / "pipe") as draft, draft.open("wb") as file:
            file.write(b"0 rows")
            file.seek(0)
            file.write(b"7")
        assert reader.read() == b"7 rows"
    assert (tmp_path / "pipe").is_fifo() and storage.names_in(tmp_path) == ["pipe"]


def test_a_device_is_written_into(tmp_path):
    ours, terminal = os.openpty()
    (tmp_path / "out").symlink_to(os.ttyname(terminal))
    write_file(tmp_path / "out", b"text")
    assert os.read(ours, 9) == b"text" and (tmp_path / "out").is_char_device()
    os.close(terminal)
    os.close(ours)


def test_a_descriptor_that_the_shell_opened_to_append_keeps_what_its_file_had(tmp_path):
    (tmp_path / "log").write_text("earlier, ")
    with (tmp_path / "log").open("a") as log:
        (tmp_path / "out").symlink_to(f"/dev/fd/{log.fileno()}")
        write_file(tmp_path / "out", b"later")
    assert (tmp_path / "log").read_text() == "earlier, later"


@pytest.mark.parametrize("clear", [lambda folder: write_file(folder / "out", b"second"), remove_drafts])
def test_a_dead_draft_is_cleared_and_a_live_one_is_not(tmp_path, clear):
    with staged(tmp_path / "out") as draft:
        draft.write_text("first")
        shutil.copytree(draft.parent, tmp_path / ".out.0123abcd.partial")  # as a kill would leave it
        clear(tmp_path)
    assert storage.names_in(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "first"


def test_a_failure_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(BertjaxError, match="No space left"), staged(tmp_path / "out"):
        raise OSError(28, "No space left on device")
    assert storage.names_in(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "old"


def test_deleting_a_link_leaves_the_folder_that_it_leads_to(tmp_path):
    write_file(tmp_path / "mine/notes", b"mine")
    (tmp_path / "link").symlink_to("mine")
    storage.remove(tmp_path / "link")
    assert storage.names_in(tmp_path) == ["mine"] and storage.names_in(tmp_path / "mine") == ["notes"]


@pytest.mark.parametrize("name", ["run[12]", "run*", "run?", "run"])
def test_a_name_in_a_bucket_is_never_a_pattern_to_delete_or_move(bucket, name):  # noqa: F811
    for folder in name, "run1", "run2":
        for file in "a", "b/c", "d/e":
            write_file(storage.as_path(f"gs://b/{folder}/{file}"), folder.encode())
    others = {key: value for key, value in bucket.objects.items() if value[0] != name.encode()}
    folder = storage.as_path(f"gs://b/{name}")
    assert list(storage.objects_matching(f"{folder}/a")) == [f"gs://b/{name}/a"]
    storage.remove(folder / "a")
    storage.move(folder / "b", folder / "aside")
    assert storage.sizes_in(folder).keys() == {"aside/c", "d/e"}
    storage.remove(folder)
    assert bucket.objects == others
