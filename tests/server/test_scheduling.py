import numpy as np
import pytest

from bertjax.core.task import Grid
from bertjax.server.scheduling import plan_batch, shapes_for

SHAPES = shapes_for(256, Grid(eval_tokens=1024))


def waiting(lengths):
    return dict(sorted(enumerate(map(int, lengths)), key=lambda pair: -pair[1]))


def test_a_tpu_gets_few_shapes_that_suit_it():
    shapes = shapes_for(384, Grid(8, 128, 8 * 8192))
    assert {shape.length for shape in shapes} == {128, 256, 384} and len(shapes) <= 15
    assert all(shape.rows % 8 == 0 for shape in shapes)


@pytest.mark.parametrize("seed", range(30))
def test_a_batch_is_a_compiled_shape_that_serves_the_first_request(seed):
    rng = np.random.default_rng(seed)
    requests = [waiting(rng.integers(1, rng.choice([4, 30, 257]), rng.integers(1, 60))) for _ in range(1 + seed % 7)]
    while requests:
        picks, placement, shape = plan_batch(requests, SHAPES)
        assert shape in SHAPES and picks == sorted(set(picks)) and (0, next(iter(requests[0]))) in picks
        cells = np.zeros((shape.rows, shape.length + 1), int)
        for (turn, number), row, start in zip(picks, placement.row, placement.start, strict=True):
            cells[row, start : start + requests[turn].pop(number)] += 1
        assert cells.max() == 1 and not cells[:, -1].any() and placement.slot.max() < shape.slots
        assert len(set(zip(placement.row, placement.slot, strict=True))) == len(picks)
        requests = [own for own in requests if own]


def test_small_requests_go_in_the_first_batch_of_a_large_one():
    picks = plan_batch([waiting([16] * 2000), *(waiting([16]) for _ in range(20))], SHAPES).picks
    assert len(picks) == 64 and {turn for turn, _ in picks} == set(range(21))


@pytest.mark.parametrize(("texts", "rows", "taken"), [(1, 1, 1), (20, 4, 16), (28, 4, 16), (29, 8, 29), (100, 16, 64)])
def test_a_batch_is_padded_only_a_little(texts, rows, taken):
    plan = plan_batch([waiting([16]) for _ in range(texts)], SHAPES)
    assert (plan.shape.rows, len(plan.picks)) == (rows, taken)
