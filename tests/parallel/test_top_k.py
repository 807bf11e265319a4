import numpy as np
import pytest

from bertjax.parallel import top_k
from bertjax.parallel.mesh import make_mesh
from bertjax.parallel.top_k import Scanner


@pytest.mark.parametrize(("count", "k", "resident_bytes"), [(203, 13, 0), (203, 13, 1 << 20), (11, 50, 0), (0, 3, 0)])
def test_chunks_and_devices_give_the_exact_best_with_the_earliest_of_equals_first(
    count, k, resident_bytes, monkeypatch
):
    monkeypatch.setattr(top_k, "_QUERIES_AT_ONCE", 4)
    rng = np.random.default_rng(0)
    # Whole numbers tie exactly. The first query's scores are all negative, so padding would beat them.
    vectors, queries = rng.integers(1, 4, (count, 3)).astype(np.float32), rng.integers(-2, 3, (7, 3)).astype(np.float32)
    queries[0] = -1
    scanner = Scanner(vectors, make_mesh(), chunk_rows=8, resident_bytes=resident_bytes)
    found, scores = scanner.top_k(queries, k), queries @ vectors.T
    assert found.positions.tolist() == [sorted(range(count), key=lambda at: -row[at])[:k] for row in scores]
    np.testing.assert_array_equal(found.scores, np.take_along_axis(scores, found.positions, 1))
    assert bool(scanner._resident) == bool(resident_bytes)


def test_each_device_gets_its_own_rows_of_a_chunk():
    chunks = list(Scanner(np.ones((100, 3), np.float32), make_mesh(), chunk_rows=8)._chunks())
    assert [[shard.data.shape for shard in vectors.addressable_shards] for vectors, _ in chunks] == [[(8, 3)] * 4] * 4
