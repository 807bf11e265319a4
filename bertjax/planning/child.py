"""A call in a process of its own, so that a crash in native code is an error that can be reported."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError


class Crashed(BertjaxError):
    """The process ended with no answer. The message says how."""


def call(work: Callable[[], Any], environment: Mapping[str, str]) -> Any:
    """Return the result of `work`, which must pickle, or raise its `BertjaxError`.

    The child has this process's streams and import path, and these changes to its environment.
    """
    environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.TemporaryDirectory(prefix="bertjax-") as scratch:
        question = Path(scratch, "question")
        answer = Path(scratch, "answer")
        question.write_bytes(pickle.dumps(work))
        command = [sys.executable, "-P", "-m", __name__, str(question), str(answer)]
        code = subprocess.run(command, env=environment, close_fds=False).returncode  # a config may be /dev/fd/63
        if not answer.exists():
            raise Crashed(signal.strsignal(-code) if code < 0 else f"exit status {code}")
        outcome = pickle.loads(answer.read_bytes())
    if isinstance(outcome, BertjaxError):
        raise outcome
    return outcome


def _answer(question: Path, answer: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports it
    try:
        work = pickle.loads(question.read_bytes())
        outcome = work()
    except BertjaxError as error:
        outcome = BertjaxError(str(error))
    answer.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _answer(*map(Path, sys.argv[1:]))
