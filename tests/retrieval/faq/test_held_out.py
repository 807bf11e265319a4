"""A tuned index's threshold and accuracy, with a made-up tuning that learns its examples by heart."""

import dataclasses

import numpy as np
import pytest

import bertjax
from bertjax import Finished, Record
from bertjax.retrieval.faq import rehearsals, selection
from bertjax.retrieval.faq.episodes import Episodes, EpisodeShape
from bertjax.retrieval.faq.held_out import HeldOut, digests
from bertjax.retrieval.faq.ranking import METHODS, Examples
from bertjax.retrieval.faq.selection import choose, choose_tuned
from bertjax.retrieval.faq.task import Faq
from tests.retrieval.faq.samples import LABELS, TEXTS
from tests.support.helpers import ROOT, random_sequences

CENTERS = np.random.default_rng(0).normal(size=(12, 32))
NOTHING, NO_VECTORS = HeldOut.decode("", ""), np.zeros((0, 32), np.float32)


def vectors_of(classes, is_seen=False, seed=1):
    noise = np.random.default_rng(seed).normal(size=(len(classes), 32)) * np.where(is_seen, 0.3, 1.3).reshape(-1, 1)
    return (CENTERS[classes] + noise).astype(np.float32)


class Tuning:
    def __init__(self, sizes, earlier=NOTHING, synthetic_examples=0):
        self.classes = np.repeat(np.arange(len(sizes)), sizes)
        self.texts, self.left_out = [f"question {at}" for at in range(len(self.classes))], []
        self.examples = Examples(vectors_of(self.classes, True), self.classes)
        records = [Record(text, "", "") for text in self.texts]
        records += [Record(f"name {label}", "", "a label's name") for label in range(synthetic_examples)]
        sequences = dataclasses.replace(
            random_sequences(len(records), 0), records=records, targets={"number": np.arange(len(records))}
        )
        data = Episodes(sequences, np.append(self.classes, np.arange(synthetic_examples)), EpisodeShape(2, 2, 1))
        self.record = HeldOut.decode(*rehearsals.measure(data, earlier, self.rehearse).encode())

    def rehearse(self, part, asked):
        assert set(part.classes) == set(self.classes)
        is_seen = np.isin(asked.targets["number"], part.sequences.targets["number"])
        self.left_out.append(set(np.flatnonzero(~is_seen)))
        return {"vector": vectors_of(self.classes, is_seen)}

    def choose(self, name="auto", outside=NO_VECTORS, kept=slice(None)):
        return choose_tuned(self.examples.take(kept), name, outside, np.array(self.texts)[kept].tolist(), self.record)


def on_new_questions(chosen, labels):
    """The share that gets an answer, and the accuracy."""
    classes = np.resize(labels, 3000)
    scores = chosen.ranker.scores(vectors_of(classes, seed=2))
    return (scores.max(1) >= chosen.threshold).mean(), (chosen.ranker.classes[scores.argmax(1)] == classes).mean()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("each", [6, 40])
def test_the_threshold_and_the_accuracy_hold_for_new_questions(name, each):
    chosen = Tuning([each] * 10).choose(name)
    answered, accuracy = on_new_questions(chosen, range(10))
    assert 0.92 <= answered < 1 and chosen.accuracy == pytest.approx(accuracy, abs=0.08)


def test_out_of_scope_questions_are_weighed_against_unseen_examples():
    outside = np.random.default_rng(3).normal(size=(2, 300, 32)).astype(np.float32)
    chosen = Tuning([20] * 10).choose(outside=outside[0])
    assert on_new_questions(chosen, range(10))[0] > 0.8
    assert (chosen.ranker.scores(outside[1]).max(1) < chosen.threshold).mean() > 0.8


def test_each_example_is_left_out_once_but_never_a_name_or_a_labels_only_one():
    tuning = Tuning([1, 2, 7], synthetic_examples=3)
    assert sorted(at for part in tuning.left_out for at in part) == list(range(1, 10))
    assert sorted(tuning.record.outcomes["text"]) == sorted(digests(tuning.texts[1:]))
    assert tuning.record.has_seen(["QUESTION  0", "name 2", "another"]).tolist() == [True, True, False]


def test_rehearsals_stop_when_enough_examples_are_scored(monkeypatch):
    monkeypatch.setattr(rehearsals, "_ENOUGH", 10)
    assert len(Tuning([10] * 3).left_out) == 1


def test_tuning_again_holds_out_only_what_the_first_tuning_never_saw():
    first = Tuning([6, 6])
    second = Tuning([6, 6, 6], first.record)
    assert set.union(*second.left_out) == set(range(12, 18)) and len(second.record.outcomes) == 18


def test_added_examples_are_cross_validated_and_removed_ones_lose_their_say():
    tuning = Tuning([20] * 4)
    before = tuning.choose()
    classes = np.arange(4, 12).repeat(20)
    hard = vectors_of(classes) + 2 * np.random.default_rng(4).normal(size=(160, 32)).astype(np.float32)
    both = Examples(np.vstack([tuning.examples.vectors, hard]), np.append(tuning.classes, classes))
    after = choose_tuned(both, "auto", NO_VECTORS, tuning.texts + [f"new {at}" for at in range(160)], tuning.record)
    assert after.threshold < before.threshold and after.accuracy < before.accuracy - 0.1

    lowest = tuning.record.outcomes["text"][tuning.record.outcomes["score"][:, -1] <= before.threshold]
    assert tuning.choose(kept=~np.isin(digests(tuning.texts), lowest)).threshold > before.threshold


def test_another_faq_is_judged_as_with_an_untuned_encoder():
    classes = np.arange(3).repeat(9)
    examples = Examples(vectors_of(classes), classes)
    chosen = choose_tuned(examples, "auto", NO_VECTORS, [f"new {at}" for at in range(27)], Tuning([4, 4]).record)
    assert chosen[1:] == choose(examples, "auto", NO_VECTORS)[1:]


@pytest.mark.parametrize("count", [60, 200, 1000])
def test_nearly_every_sample_gives_a_threshold_that_answers_enough(count):
    turned_away = np.array([selection._tolerance_limit(row) for row in np.random.default_rng(0).random((1000, count))])
    assert 0.98 < (turned_away <= 0.08).mean() < 1


def test_a_model_that_an_earlier_release_tuned_gets_a_guess_and_no_accuracy(model, capsys):
    earlier = dataclasses.replace(model, task=Faq(ways=2))
    index = bertjax.FaqIndex(earlier, TEXTS, LABELS)
    assert index.threshold is not None and index.validation_accuracy is None
    assert "an earlier release tuned this model" in capsys.readouterr().err
    assert Faq(ways=2).finish(Finished(earlier.task, None, None, None, None)).tuned_on == ""


def test_a_stored_tuned_model_keeps_its_record(tmp_path):
    """tests/stored/model_faq_tuned is never written again."""
    model = bertjax.load(ROOT / "tests/stored/model_faq_tuned")
    record, index = model.task.tuning_record, bertjax.FaqIndex(model, TEXTS, LABELS)
    assert record.has_seen(TEXTS).all() and len(record.outcomes) == 5
    assert index.threshold == record.outcomes["score"][:, METHODS.index("probe")].min()
    with pytest.raises(bertjax.BertjaxError, match="record of its tuning is damaged"):
        HeldOut.decode(model.task.tuned_on, model.task.held_out[:-4])
