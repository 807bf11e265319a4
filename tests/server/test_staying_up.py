import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from bertjax.server import app, listening
from bertjax.server.batcher import Program
from tests.server.conftest import metric, model_for, serving, wait_until
from tests.support.helpers import REFERENCE

JSON = {"content-type": "application/json"}


@contextmanager
def raw(client, head, body=b"", end=b"\r\n\r\n"):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /embed HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n")
        connection.sendall(head + end + body)
        yield connection


@contextmanager
def held_devices(monkeypatch):
    """Each batch waits until the block ends. It gives the number of sequences in those that have come."""
    gate, seen, start = threading.Event(), [], Program.start

    def held(program, sequences, *more):
        seen.append(len(sequences.lengths))
        gate.wait(60)
        return start(program, sequences, *more)

    monkeypatch.setattr(Program, "start", held)
    try:
        yield seen
    finally:
        gate.set()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"inputs": "a"', 400, "not valid JSON"),
        (b'{"inputs": "\\ud800"}', 400, "not valid JSON"),
        (b'{"inputs": "\xff"}', 400, "UTF-8"),
        (b"[" * 40_000, 400, "not valid JSON"),
        (b"null", 422, "got `null`"),
        ({"inputs": None}, 422, "$.inputs"),
        ({"inputs": ["a", None]}, 422, "$.inputs[1]"),
        ({"inputs": "a", "normalise": False}, 422, "unknown field `normalise`"),
        ({"inputs": "a", "dimensions": 0}, 422, "$.dimensions"),
        ({"inputs": ["a", [2]]}, 422, "all be texts"),
        ({"inputs": [2, 10**30, 3]}, 422, "from 0 to 36"),
        ({"inputs": []}, 400, "no inputs"),
        ({"inputs": ["a", ""]}, 400, "input 1 is empty"),
        ({"inputs": ["a"] * 201}, 413, "--max-client-batch-size"),
        ({"inputs": ["a " * 30] * 100}, 413, "--max-request-tokens"),
        ({"inputs": "a" * 50_000}, 413, "--payload-limit"),
        ({"inputs": "a " * 40, "truncate": False}, 413, "32 tokens"),
        ({"inputs": [2] * 32 + [3]}, 413, "never cut"),
        ({"inputs": [[2, 9, 3], [2, 9]]}, 422, "input 1 are not this model's"),
        ({"inputs": [9] * 40 + [3]}, 422, "check_embedding_ctx_length=False"),
        ({"inputs": [2]}, 422, "begin with [2] and end with [3]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_fails_alone_and_names_the_cause(embedder, body, status, cause):
    response = embedder.post("/embed", content=body if isinstance(body, bytes) else json.dumps(body), headers=JSON)
    assert response.status_code == status and cause in response.json()["error"]
    assert embedder.post("/embed", json={"inputs": "a\x00"}).is_success


def test_other_types_methods_and_paths_are_named(embedder):
    assert embedder.post("/embed", content='{"inputs": "a"}').status_code == 415
    assert [embedder.get(path).status_code for path in ("/embed", "/nothing")] == [405, 404]


def test_a_body_is_refused_while_it_is_still_coming(embedder, monkeypatch):
    with raw(embedder, b"Transfer-Encoding: chunked", b"ffffff\r\n" + b" " * 60_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    monkeypatch.setattr(app, "_SECONDS_FOR_A_BODY", 0.05)
    with raw(embedder, b"Content-Length: 20", b"{") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_waiting_requests_share_a_batch_and_a_client_that_leaves_frees_its_place(monkeypatch):
    with serving(model_for(), max_concurrent_requests=5) as client, ThreadPoolExecutor(5) as pool:

        def ask():
            return client.post("/embed", json={"inputs": "a"})

        with held_devices(monkeypatch) as batches:
            answers = [pool.submit(ask)]
            wait_until(lambda: batches)
            answers += [pool.submit(ask) for _ in range(3)]
            with raw(client, b"Content-Length: 21", b'{"inputs": ["a","b"]}'):
                wait_until(lambda: metric(client, "queue_size") == 5)
                refused = ask()
            wait_until(lambda: metric(client, "queue_size") == 4)
            answers.append(pool.submit(ask))
            wait_until(lambda: metric(client, "queue_size") == 5)
        assert refused.status_code == 429 and refused.json()["error_type"] == "Overloaded"
        assert all(answer.result().is_success for answer in answers) and batches == [1, 4]


def test_it_is_not_ready_until_everything_is_compiled(monkeypatch):
    with ExitStack() as later:
        with held_devices(monkeypatch) as batches:
            client = later.enter_context(serving(model_for(), wait=False))
            wait_until(lambda: batches)
            assert client.get("/health").status_code == client.post("/embed", json={"inputs": "a"}).status_code == 503
        wait_until(lambda: client.get("/health").is_success)


def test_when_the_worker_dies_nothing_hangs_and_no_text_is_logged(monkeypatch, capfd):
    def die(*arguments):
        raise MemoryError("".join(["my ", "secret"]))

    with serving(model_for()) as client:
        monkeypatch.setattr(Program, "start", die)
        for response in [client.post("/embed", json={"inputs": "a"}) for _ in range(2)] + [client.get("/health")]:
            assert response.status_code == 503 and "worker died of MemoryError" in response.json()["error"]
    log = capfd.readouterr().err
    assert "MemoryError" in log and "my secret" not in log


def test_a_key_guards_all_but_health_and_metrics():
    with serving(model_for(), key="sesame") as client:
        for header, status in (b"Bearer sesame", 200), (b"Bearer sesam", 401), (b"sesame", 401), (b"Bearer \xe9", 401):
            assert client.post("/embed", json={"inputs": "a"}, headers={"authorization": header}).status_code == status
        assert [client.get(path).status_code for path in ("/info", "/health", "/metrics")] == [401, 200, 200]


def test_headers_have_a_limit_that_bodies_do_not_count_towards():
    with serving(model_for()) as client:
        with raw(client, b"X-Padding: " + b"a" * 70_000, end=b"") as connection:
            assert connection.recv(12) == b"HTTP/1.1 400"
        assert client.post("/embed", json={"inputs": "a " * 300_000}).is_success


@pytest.mark.parametrize("host", ["0.0.0.0", "0", ""])
def test_a_wide_address_needs_a_key_or_the_flag(host, cli, monkeypatch):
    def refuse(address, family):
        raise OSError(f"would listen on {address[0]}")

    monkeypatch.setattr(socket, "create_server", refuse)
    monkeypatch.delenv("BERTJAX_API_KEY", raising=False)
    command = "serve", "nothing", "--host", host
    assert "set BERTJAX_API_KEY to ask for a key, or add --no-key" in cli(*command).error
    assert "would listen on 0.0.0.0" in cli(*command, "--no-key").error
    monkeypatch.setenv("BERTJAX_API_KEY", "sesame")
    assert "would listen on 0.0.0.0" in cli(*command).error
    assert "drop one of the two" in cli(*command, "--no-key").error


def test_a_client_that_stops_reading_loses_its_connection(monkeypatch):
    monkeypatch.setattr(listening, "_SECONDS_TO_READ", 0.05)
    aborted, lost = threading.Event(), listening._Protocol.connection_lost
    with serving(model_for()) as client:
        monkeypatch.setattr(app.App, "_read", lambda *_: app.Response(bytes(30_000_000)))
        monkeypatch.setattr(listening._Protocol, "connection_lost", lambda *given: (lost(*given), aborted.set()))
        client.close()
        aborted.wait(10)
        aborted.clear()
        with raw(client, b"Content-Length: 2", b"{}") as connection:
            assert aborted.wait(10) and len(connection.makefile("rb").read()) < 30_000_000


def test_stopping_has_a_deadline_that_no_work_can_hold_up(embedder, monkeypatch, capsys):
    codes = queue.Queue()
    monkeypatch.setattr(os, "_exit", codes.put)
    server = listening.server_for(embedder.app, seconds_to_stop=0.01)
    for _ in range(2):
        server.handle_exit(signal.SIGTERM, None)
    assert codes.get(timeout=10) == 0 and "--shutdown-timeout" in capsys.readouterr().err


def test_a_notice_that_would_quote_a_request_is_not_logged(embedder, capfd):
    conflict = [{"text": "my secret", "label": label} for label in "ab"]
    assert embedder.post("/faq", json={"query_set": ["a"], "support_set": conflict}).is_success
    assert "secret" not in capfd.readouterr().err


def test_a_bad_start_is_named_before_the_model_is_read(cli, monkeypatch):
    with listening.bind("127.0.0.1", 0) as taken:
        assert "cannot listen" in cli("serve", "nothing", "--port", taken.getsockname()[1]).error
    assert "--payload-limit must be at least 1" in cli("serve", "nothing", "--payload-limit", 0).error
    assert "add --index" in cli("serve", "nothing", "--show-examples").error
    monkeypatch.setenv("BERTJAX_API_KEY", "")
    assert "BERTJAX_API_KEY is empty" in cli("serve", "nothing").error


@pytest.mark.slow
def test_sigterm_finishes_what_was_accepted_and_the_log_has_no_text_or_key():
    command = [sys.executable, "-m", "bertjax", "serve", REFERENCE / "hf-safetensors/model", "--port", "0"]
    environment = os.environ | {"BERTJAX_API_KEY": "sesame"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.match("ready at (.*)", line)))
            assert url.startswith("http://127.0.0.1:")
            client = httpx.Client(base_url=url, headers={"authorization": "Bearer sesame"}, trust_env=False)
            wait_until(lambda: client.get("/health").is_success)
            conflict = [{"text": "my secret", "label": label} for label in "ab"]
            assert client.post("/faq", json={"query_set": ["a"], "support_set": conflict}).is_success
            head = b"Authorization: Bearer sesame\r\nContent-Length: 15\r\nExpect: 100-continue"
            with raw(client, head) as connection:
                assert b"100 Continue" in connection.recv(100)
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: socket.socket().connect_ex(connection.getpeername()))
                connection.sendall(b'{"inputs": "a"}')
                assert connection.recv(12) == b"HTTP/1.1 200"
            assert process.wait(60) == 0 and not re.search("secret|sesame", process.stderr.read())
        finally:
            process.kill()
