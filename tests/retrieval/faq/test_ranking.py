"""The methods and their selection, on made-up vectors."""

import numpy as np
import pytest

from bertjax.retrieval.faq import selection
from bertjax.retrieval.faq.ranking import METHODS, Examples, Method, Ranker
from bertjax.retrieval.faq.selection import auroc, choose, folds
from bertjax.retrieval.vectors import unit

NONE = np.zeros((0, 32), np.float32)


def clusters(sizes, seed=0, noise=0.5):
    centers = np.random.default_rng(99).normal(size=(len(sizes), 32))
    classes = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    vectors = centers[classes] + np.random.default_rng(seed).normal(0, noise, (len(classes), 32))
    return Examples(vectors.astype(np.float32), classes)


def test_scores_and_nearest_examples_are_what_a_loop_gives():
    examples, queries = clusters([3, 1, 5]), clusters([2, 2, 2], seed=1).vectors
    prototype, nearest = (Ranker.fit(examples, Method(name)) for name in ("prototype", "nearest"))
    for row, query in enumerate(unit(queries)):
        for label in range(3):
            members = np.flatnonzero(examples.classes == label)
            cosines, mean = unit(examples.vectors[members]) @ query, examples.vectors[members].mean(0)
            assert nearest.scores(queries)[row, label] == pytest.approx(cosines.max(), abs=1e-6)
            assert prototype.scores(queries)[row, label] == pytest.approx(unit(mean) @ query, abs=1e-6)
            assert prototype.nearest_example(query, label) == members[cosines.argmax()]


def test_the_probe_copes_with_uneven_labels_and_vectors_in_a_narrow_cone():
    examples, queries = clusters([60, 1, 2, 30]), clusters([20] * 4, seed=1)
    scores = Ranker.fit(examples._replace(vectors=examples.vectors + 30), Method("probe", 0.03)).scores(
        queries.vectors + 30
    )
    assert (scores.argmax(1) == queries.classes).all() and scores.max() <= 1 + 1e-6


def test_cross_validation_leaves_the_probe_only_for_a_clearly_better_method():
    examples = clusters([10] * 6)
    assert choose(examples, "auto", NONE).ranker.method.name == "probe"
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (60, 1))  # no hyperplane has both halves of a label
    chosen = choose(examples._replace(vectors=examples.vectors * signs), "auto", NONE)
    assert chosen.ranker.method.name == "nearest" and chosen.accuracy > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_every_class_and_never_split_copies(seed):
    rng = np.random.default_rng(seed)
    originals = clusters(rng.integers(1, 9, 7), seed)
    examples = originals.take(np.append(np.arange(len(originals.classes)), rng.integers(0, len(originals.classes), 9)))
    splits = folds(examples)
    assert len(folds(examples._replace(vectors=examples.vectors + 9))) == len(splits)  # as from max pooling
    for kept, held_out in splits:
        assert set(kept.classes) == set(range(7))
        assert (unit(held_out.vectors) @ unit(kept.vectors).T).max() < 0.9999
    assert (
        sum(len(held_out.classes) for _, held_out in splits)
        == (np.bincount(originals.classes) > 1)[examples.classes].sum()
    )


def test_the_work_of_selection_is_bounded(monkeypatch):
    monkeypatch.setattr(selection, "_MOST_HELD_OUT", 20)
    monkeypatch.setattr(selection, "_MOST_PROBED_LABELS", 4)
    assert [len(held_out.classes) for _, held_out in folds(clusters([50] * 5))] == [20]
    assert choose(clusters([5] * 5), "auto", NONE).ranker.method.name == "prototype"


@pytest.mark.parametrize("name", METHODS)
def test_thresholds(name):
    examples, fresh = clusters([20] * 5), clusters([40] * 5, seed=1).vectors
    outside = np.random.default_rng(2).normal(size=(2, 100, 32)).astype(np.float32)
    ranker, threshold, _ = choose(examples, name, NONE)
    assert 0.88 < (ranker.scores(fresh).max(1) >= threshold).mean() < 1
    ranker, threshold, _ = choose(examples, name, outside[0])
    assert ranker.scores(fresh).max(1).min() > threshold > np.quantile(ranker.scores(outside[1]).max(1), 0.98)


@pytest.mark.parametrize("name", ["auto", *METHODS])
@pytest.mark.parametrize("sizes", [[1], [4], [1, 1, 1], [2, 1]], ids=str)
def test_degenerate_sets_work(name, sizes):
    examples = clusters(sizes)
    ranker, threshold, accuracy = choose(examples, name, NONE)
    assert (ranker.scores(examples.vectors).argmax(1) == examples.classes).all()
    assert (threshold is None) == (accuracy is None) == (max(sizes) == 1)
    assert np.isfinite(choose(examples, name, -examples.vectors).threshold)


def test_auroc_counts_a_tie_as_half():
    assert auroc(np.array([0.9, 0.5]), np.array([0.5, 0.1])) == 3.5 / 4


def test_whitening_sees_past_what_the_examples_of_every_label_differ_in():
    def in_many_styles(examples, seed):
        styles = np.random.default_rng(seed).normal(0, 12, (len(examples.classes), 3)).astype(np.float32)
        return examples._replace(vectors=np.hstack([examples.vectors, styles]))

    examples, queries = in_many_styles(clusters([3] * 20, noise=1), 0), in_many_styles(clusters([20] * 20, 1, 1), 1)
    plain, whitened = (
        (Ranker.fit(examples, Method("probe", 0.03, 3, strength)).scores(queries.vectors).argmax(1) == queries.classes)
        for strength in (0, 0.3)
    )
    assert whitened.mean() > plain.mean() + 0.05
