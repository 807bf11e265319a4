"""Who hears a notice, and how often."""

import threading
from concurrent.futures import ThreadPoolExecutor

from bertjax.base.notices import notice, notice_once, one_call, quiet, quiet_process
from bertjax.base.prefetch import map_ahead, prefetch


def heard(capsys):
    return [line.removeprefix("notice: ") for line in capsys.readouterr().err.splitlines()]


def test_a_quiet_thread_silences_no_other(capsys):
    entered, may_leave = threading.Event(), threading.Event()

    def work():
        with quiet():
            notice("muted")
            entered.set()
            may_leave.wait(10)

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        entered.wait(10)
        notice("meanwhile")
        with quiet():  # began after the other, and ends after it
            may_leave.set()
            done.result()
    notice("afterwards")
    assert heard(capsys) == ["meanwhile", "afterwards"]


def test_a_quiet_process_is_quiet_in_every_thread_until_it_ends(capsys):
    with ThreadPoolExecutor(1) as pool:
        with quiet_process():
            pool.submit(notice, "muted").result()
        with quiet_process(False):
            pool.submit(notice, "heard").result()
    assert heard(capsys) == ["heard"]


def test_a_notice_is_given_once_in_each_call(capsys):
    @one_call()
    def inner():
        notice_once("guessed")
        notice_once("12% unknown", subject="unknown")

    @one_call()
    def outer():
        inner()
        inner()
        notice_once("15% unknown", subject="unknown")

    outer()
    outer()
    assert heard(capsys) == ["guessed", "12% unknown"] * 2


def test_a_notice_that_nobody_heard_is_still_due(capsys):
    with one_call():
        with quiet():
            notice_once("guessed")
        notice_once("guessed")
    assert heard(capsys) == ["guessed"]


def test_background_work_belongs_to_its_call(capsys):
    def say(item):
        notice_once("guessed")
        return item

    with one_call():
        assert list(prefetch(map(say, [1, 2, 3]))) == list(map_ahead(say, iter([1, 2, 3])))
    assert heard(capsys) == ["guessed"]
