"""Against a stand-in for the Hub on loopback."""

import functools
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.formats import hub
from tests.support.helpers import REFERENCE

MODEL, COMMIT = REFERENCE / "hf-safetensors/model", "a" * 40
FILES = {f"inner/{path.name}": path.read_bytes() for path in MODEL.iterdir()}


class Hub(BaseHTTPRequestHandler):
    """It has the reference model in the folder `inner` of the revision `v2`."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        if self.server.failures and "/acme/bert" in path:
            self.answer(*self.server.failures.pop(0))
        elif "/resolve/" in path:
            content = FILES[path.partition(f"{COMMIT}/")[2]]
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}, content)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(one), "oid": COMMIT} for name, one in FILES.items()]
            self.answer(200, {}, json.dumps(tree).encode())
        elif path.endswith("/revision/v2"):
            info = {"id": "acme/bert", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            self.answer(200, {}, json.dumps(info).encode())
        else:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def answer(self, code, headers, content=b""):
        self.send_response(code)
        for key, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.failures, server.waits, address = [], [], f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            huggingface_hub.snapshot_download, endpoint=address, cache_dir=tmp_path, token=False
        )
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "time", SimpleNamespace(sleep=server.waits.append))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_revision_and_a_subfolder_after_the_hub_was_busy(server):
    server.failures += [(429, {"Retry-After": "7"}), (503, {})]
    assert bertjax.inspect("acme/bert", revision="v2", subfolder="inner") == bertjax.inspect(MODEL)
    assert server.waits == [7, 2]
    with pytest.raises(BertjaxError, match="no model in the subfolder 'other'"):
        bertjax.inspect("acme/bert", revision="v2", subfolder="other")


@pytest.mark.parametrize(
    ("failures", "advice"),
    [
        ([(401, {"X-Error-Code": "GatedRepo"})], "gated; ask for access"),
        ([(401, {"X-Error-Code": "RepoNotFound"})], "if it is private, run `hf auth login`"),
        ([], "no revision 'v3'"),
        ([(429, {})] * 5, "try again in a few minutes"),
        ([(503, {})] * 5, "error 503; try again later"),
    ],
)
def test_an_error_says_what_to_do(server, failures, advice):
    server.failures += failures
    with pytest.raises(BertjaxError, match=advice):
        bertjax.inspect("acme/bert", revision="v3")
    assert len(server.waits) == max(len(failures) - 1, 0)


def test_offline(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BertjaxError, match="unset HF_HUB_OFFLINE"):
        bertjax.inspect("acme/bert")


def test_a_local_folder_has_subfolders_and_no_revisions():
    assert bertjax.inspect(MODEL.parent, subfolder="model")["format"] == "hf"
    with pytest.raises(BertjaxError, match="revision is for a model on the Hub"):
        bertjax.inspect(MODEL, revision="v2")
    with pytest.raises(BertjaxError, match="a path inside"):
        bertjax.inspect(MODEL, subfolder="../model")
