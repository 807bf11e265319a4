"""gs:// paths, against an emulator on loopback. Only child processes use them, so no setting outlives a test."""

import json
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.cluster.conftest import VOCAB, free_port, wait_for
from tests.support.corpora import NO_LAYERS
from tests.support.helpers import REFERENCE

pytestmark = pytest.mark.cluster


class Bucket:
    def __init__(self, address):
        self._address = address

    def _ask(self, path, name="", content=None):
        url = self._address + path.format(urllib.parse.quote(name, safe=""))
        request = urllib.request.Request(url, content, {"Content-Type": "application/octet-stream"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read()

    def names(self, prefix=""):
        try:
            return [
                item["name"]
                for item in json.loads(self._ask("/storage/v1/b/bucket/o?prefix={}", prefix)).get("items", [])
            ]
        except urllib.error.URLError:  # not listening yet
            return None

    def read(self, name):
        return self._ask("/download/storage/v1/b/bucket/o/{}?alt=media", name)

    def write(self, name, content):
        self._ask("/upload/storage/v1/b/bucket/o?uploadType=media&name={}", name, content)


@pytest.fixture
def bucket(machines):
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    emulator = machines.python("-m", "tests.cluster.emulator", port)
    machines.environment |= {
        "STORAGE_EMULATOR_HOST": address,
        "FSSPEC_GS": json.dumps({"token": "anon"}),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which asks for the kind of bucket over gRPC
        "EPATH_USE_TF": "false",  # where TensorFlow is installed Orbax would use its client, which knows no emulator
        "TENSORSTORE_GCS_HTTP_URL": address,
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",  # TensorStore's only way not to look for credentials
    }
    wait_for(lambda: Bucket(address).names() is not None, emulator, pause=0.1)
    return Bucket(address)


def test_two_hosts_train_from_a_bucket_into_a_bucket_through_a_kill(machines, bucket, pretraining, tmp_path):
    for name in "a.txt", "b.txt":
        bucket.write(f"text/{name}", (tmp_path / name).read_bytes())
    for text, folder in ("gs://bucket/text/a*", "gs://bucket/corpus"), (tmp_path / "a.txt", tmp_path / "corpus"):
        machines.python("-m", "bertjax", "prepare", text, "-o", folder, "--tokenizer", VOCAB).ends_with()
    del pretraining["tokenizer.source"]
    local = (
        pretraining | NO_LAYERS | {"data.train": tmp_path / "corpus", "train.steps": 16, "train.checkpoint_every": 4}
    )
    local |= {"corpus.rows_per_read": 4}
    remote = local | {
        "data.train": "gs://bucket/corpus",
        "data.eval": "gs://bucket/text/b.txt",
        "output": "gs://bucket/run",
    }
    bucket.write("run/checkpoints/5/notes.txt", b"mine")

    hosts = machines.train(remote, 2)
    wait_for(lambda: bucket.names("run/checkpoints/8/default"), *hosts, pause=0.2)
    for host in hosts:
        host.kill()
    for config in remote, local:
        for host in machines.train(config, 2):
            host.ends_with()

    assert json.loads(bucket.read("run/results.json"))["train"]["resumed_from"] in (4, 8)
    assert [json.loads(line)["step"] for line in bucket.read("run/metrics.jsonl").splitlines()] == list(range(1, 17))
    assert bucket.read("run/model/encoder.safetensors") == (tmp_path / "run/model/encoder.safetensors").read_bytes()
    kept = {name.split("/")[2] for name in bucket.names("run/checkpoints/")}
    assert {name for name in kept if name.isdecimal()} == {"5", "12", "16"}
    assert bucket.names("run/tensorboard/") and not bucket.names("run/.")


def test_models_are_read_from_buckets_and_written_to_them(machines, bucket):
    script = f"""
import bertjax, numpy as np, pytest
from bertjax.base.storage import as_path
from bertjax.base.lease import hold_folder

model = bertjax.load("{REFERENCE}/hf-safetensors/model")
for _ in "new", "replaced":
    model.save("gs://bucket/native")
bertjax.convert("gs://bucket/native", "gs://bucket/hf", to="hf")
for source in "gs://bucket/native/", "gs://bucket/hf", "gs://bucket/hf/model.safetensors":
    np.testing.assert_array_equal(bertjax.load(source).embed(["my card"]), model.embed(["my card"]))
with pytest.raises(bertjax.BertjaxError, match="not empty"):
    bertjax.convert("gs://bucket/native", "gs://bucket/hf", to="tf1")
bertjax.convert("gs://bucket/native", "gs://bucket/hf", to="tf1", force=True)
assert bertjax.inspect("gs://bucket/hf/bert_model.ckpt")["format"] == bertjax.inspect("gs://bucket/hf")["format"]
with pytest.raises(bertjax.BertjaxError, match="holds other files"):
    model.save("gs://bucket/hf")
for absent in "gs://bucket/absent", "gs://no-bucket/model":
    with pytest.raises(bertjax.BertjaxError, match=absent):
        bertjax.load(absent)
with pytest.raises(bertjax.BertjaxError, match="cannot write gs://no-bucket"):
    model.save("gs://no-bucket/model")
run = as_path("gs://bucket/run")
with hold_folder(run), pytest.raises(bertjax.BertjaxError, match="another run"), hold_folder(run):
    pass
"""
    bucket.write("native.txt", b"mine")
    machines.python("-c", script).ends_with()
    assert not bucket.names("hf/model.safetensors") and bucket.read("native.txt") == b"mine"


def test_a_run_in_a_folder_named_like_a_pattern_deletes_only_its_own_files(machines, bucket, classify):
    others = [f"run1/{name}" for name in ("checkpoints/1/checkpoint.json", "checkpoints/1/default/a", "results.json")]
    for name in others:
        bucket.write(name, b"mine")
    config = classify | NO_LAYERS | {"output": "gs://bucket/run[12]", "train.steps": 2, "overwrite": True}
    config |= {"train.checkpoint_every": 1, "train.keep_checkpoints": 1}
    machines.python("-c", f"import bertjax; [bertjax.train({config}) for _ in range(2)]").ends_with()
    assert json.loads(bucket.read("run[12]/results.json"))["train"]["resumed_from"] == 0
    assert sorted(bucket.names("run1/")) == others and not bucket.names("run[12]/checkpoints/1/")
