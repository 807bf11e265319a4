import itertools

import pytest

from bertjax import BertjaxError
from bertjax.base import lease, storage
from bertjax.base.shard_store import Part, ShardFormat, ShardStore, Share
from tests.support.buckets import bucket  # noqa: F401

FORMAT = ShardFormat(1, "manifest.json", "progress/plan.json", dict)


@pytest.fixture(params=["disk", "bucket"])
def store(request, tmp_path, monkeypatch, bucket):  # noqa: F811
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.03)
    return ShardStore(storage.as_path({"disk": tmp_path / "out", "bucket": "gs://b/out"}[request.param]), FORMAT)


@pytest.mark.parametrize("share_of", [Share.evenly, Share.in_teams])
@pytest.mark.parametrize(("machines", "inputs"), [(1, 3), (2, 5), (4, 1), (5, 2), (3, 3)])
def test_every_shard_falls_to_one_machine_and_none_is_idle(share_of, machines, inputs):
    taken = []
    for number in range(machines):
        share = share_of(Part(number, machines), inputs)
        shards = [shard for shard in itertools.product(share.inputs, range(7)) if share.takes(*shard)]
        assert shards
        taken += shards
    assert sorted(taken) == list(itertools.product(range(inputs), range(7)))


def test_parts_work_side_by_side_but_none_runs_twice(store):
    with store.hold(Part(0, 2)), store.hold(Part(1, 2)):
        store.claim({"size": 1})
        with pytest.raises(BertjaxError, match=r"another run is using \S*/out;"), store.hold(Part(1, 2)):
            pass
        store.commit("first", {"count": 3})
    with store.hold(Part(1, 2)):
        assert store.claim({"size": 1}) == {"size": 1} and store.read_receipt("first") == {"count": 3}
        with pytest.raises(BertjaxError, match=r"other size \(it was 1\)"):
            store.claim({"size": 2})


def test_a_folder_of_the_users_is_left_as_it_is(store):
    storage.write_bytes(store.path / "notes.txt", b"mine")
    with pytest.raises(BertjaxError, match="holds other files"), store.hold():
        pass
    assert store.sizes() == {"notes.txt": 4}
