"""`bertjax embed` on two hosts, through a kill, and from a bucket into a bucket."""

import json
import signal

import numpy as np
import pytest

import bertjax
from tests.cluster.conftest import wait_for
from tests.cluster.test_buckets import bucket  # noqa: F401
from tests.retrieval.test_embedding import IDS, MODEL, TEXTS, read_all, snapshot, write_corpus

pytestmark = pytest.mark.cluster

# A host whose disk stalls in the middle of any shard after the first four.
STALLING = """
import sys, time
from bertjax.base import drafts
from bertjax.cli.main import main
from bertjax.retrieval.shards import ShardFolder

def stall(path):
    path.write_bytes(path.read_bytes()[:99])
    time.sleep(300)

def write(folder, place, *rest, write=ShardFolder.write):
    if place.number >= 4:
        drafts.flush = stall
    write(folder, place, *rest)

ShardFolder.write = write
main(sys.argv[1:])
"""


def start(machines, program, *words):
    keys = ([f"{key}={value}" for key, value in own.items()] for own in machines.cluster(2))
    return [machines.python(*program, "embed", MODEL, *words, "--shard-size=1", *own) for own in keys]


def test_two_hosts_are_killed_and_one_finishes_their_work(machines, cli, tmp_path):
    corpus, out = write_corpus(tmp_path / "corpus.jsonl"), tmp_path / "out"
    hosts = start(machines, ["-c", STALLING], corpus, "-o", f"{out}/")
    wait_for(lambda: len(snapshot(out)) == 4 and len(list(out.glob(".*npz*.partial/new"))) == 2, *hosts, pause=0.05)
    hosts[1].terminate()
    hosts[1].ends_with(-signal.SIGTERM)
    hosts[0].kill()
    hosts[0].wait()
    finished = snapshot(out)
    assert "4 shards are finished" in cli("embed", MODEL, corpus, "-o", out, "--shard-size=1").err
    ids, vectors = read_all(out)
    assert ids == IDS and finished.items() < snapshot(out).items() and not list(out.glob(".*.partial"))
    np.testing.assert_allclose(vectors, bertjax.load(MODEL).embed(TEXTS, prompt="document"), atol=1e-6)


def test_two_hosts_embed_from_a_bucket_into_a_bucket(machines, bucket, tmp_path):  # noqa: F811
    for name, part in ("a", slice(7)), ("b", slice(7, None)):
        bucket.write(f"in/{name}.jsonl", write_corpus(tmp_path / name, IDS[part], TEXTS[part]).read_bytes())
    hosts = start(machines, ["-m", "bertjax"], "gs://bucket/in/*.jsonl", "-o", "gs://bucket/out/")
    for host in hosts:
        host.ends_with()
    assert "has 10 vectors" in hosts[0].err and "vectors" not in hosts[1].err
    show = "print(json.dumps([(*ids, *v.tolist()) for ids, v, _ in bertjax.read_shards('gs://bucket/out')]))"
    ids, vectors = zip(*json.loads(machines.python("-c", f"import bertjax, json; {show}").ends_with()), strict=True)
    assert list(ids) == IDS
    np.testing.assert_allclose(vectors, bertjax.load(MODEL).embed(TEXTS, prompt="document"), atol=1e-6)
