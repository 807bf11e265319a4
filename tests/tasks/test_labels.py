import dataclasses

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError, DataConfig, Record
from bertjax.core.data_config import Listed
from bertjax.core.run_config import read_run_config
from bertjax.tasks.classify import Classify
from bertjax.tasks.labels import choose_labels, given_labels, match_labels
from bertjax.tasks.multilabel import Multilabel
from bertjax.training.start import read_start
from tests.support.helpers import REFERENCE

NAMED, UNNAMED = REFERENCE / "hf-sharded-bf16/model", REFERENCE / "tf1-classifier/model"
TEXTS = ["my card", "where is my refund", "a", "reset password", "help ship late ?", "pay"]


def matched(labels, found):
    classes = match_labels(labels, [(label, f"row {row}") for row, label in enumerate(found)])
    return [classes[label] for label in found]


def test_names_come_before_indices(capsys):
    assert matched(["NEGATIVE", "POSITIVE"], ["positive", "NEGATIVE"]) == [1, 0]
    assert matched(["1", "2", "3"], ["3", "1"]) == [2, 0] and not capsys.readouterr().err
    assert matched(["no", "yes"], ["1", "0"]) == [1, 0] and "read as indices" in capsys.readouterr().err
    with pytest.raises(BertjaxError, match="row 1: the label '2'"):
        matched(["no", "yes"], ["1", "2", "2"])
    with pytest.raises(BertjaxError, match=r"no names, so list them in data\.labels"):
        matched(["LABEL_0", "LABEL_1"], ["yes"])


def test_labels_from_a_list_or_a_file(tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfjoy\r\nanger \r\n\r\n")
    (tmp_path / "labels.json").write_text('["joy", "anger"]')
    for names in ("joy", "anger"), (str(tmp_path / "labels.txt"),), (str(tmp_path / "labels.json"),):
        assert choose_labels({"anger"}, DataConfig(labels=names), ()) == ("joy", "anger")
    with pytest.raises(BertjaxError, match="repeated"):
        given_labels(DataConfig(labels=("a", "a")))


def test_a_files_own_numbering_is_matched_by_name():
    model = bertjax.load(NAMED)
    order = model.labels[::-1]
    rows = [(text, order.index(answer["label"])) for text, answer in zip(TEXTS, model.predict(TEXTS), strict=True)]
    assert bertjax.load(NAMED, {"data.labels": order}).labels == model.labels
    assert model.evaluate(rows, {"data.labels": order})["accuracy"] == 1


def test_placeholders_take_the_given_names():
    count = len(bertjax.load(UNNAMED).labels)
    assert bertjax.load(UNNAMED, {"data.labels": list("abcdef"[:count])}).labels == tuple("abcdef"[:count])
    with pytest.raises(BertjaxError, match=f"6 names, and the model has {count} classes"):
        bertjax.load(UNNAMED, {"data.labels": list("abcdef")})


def test_a_classifier_can_be_read_as_multilabel():
    model = bertjax.load(NAMED, {"task": "multilabel", "multilabel.threshold": 0})
    [answer] = model.predict(["my card"])
    logits = np.asarray(model([model.tokenizer.encode("my card").ids]).logits[0])
    assert answer["labels"] == [model.labels[index] for index in np.argsort(-logits)]
    np.testing.assert_allclose(answer["scores"], 1 / (1 + np.exp(np.sort(-logits))), atol=1e-5)


def test_evaluate_takes_a_tasks_keys_too():
    model = bertjax.load(NAMED)
    rows = [(text, list(model.labels)) for text in TEXTS]
    scores = [model.evaluate(rows, {"task": "multilabel", "multilabel.threshold": at})["f1"] for at in (0, 1)]
    assert scores == [1, 0]


def trained_on(labels, keys=None, kind=Classify, previous=None):
    run = read_run_config({"data.train": [("a", label) for label in labels]} | (keys or {}))
    task = kind.for_run(run, previous or kind())
    return task, task.targets(task.examples(run.data.train, run.data))["label"].tolist()


def test_labels_that_differ_in_case_or_spacing_are_one_unless_they_are_listed():
    typed = ["lost card", "Lost Card", "lost card", "lost\N{NO-BREAK SPACE} card", "Sci/Tech", "Sci / Tech", "Sci/Tech"]
    task, classes = trained_on(typed)
    assert (task.labels, classes) == (("Sci/Tech", "lost card"), [1, 1, 1, 1, 0, 0, 0])
    task, classes = trained_on([["Joy", "love"], ["joy"], ["joy"]], kind=Multilabel)
    assert (task.labels, classes) == (("joy", "love"), [[1, 1], [1, 0], [1, 0]])
    assert trained_on(["A", "a"], {"data.labels": ["a", "A"]})[1] == [1, 0]
    assert trained_on(["1 2", "12"])[1] == [0, 1]


def test_a_head_whose_labels_are_in_another_case_is_kept(classify):
    start = bertjax.load(NAMED)
    rows = [("my card", label.swapcase()) for label in start.labels]
    run = read_run_config(classify, {"model": str(NAMED), "data.train": rows})
    setup = read_start(run)
    assert setup.task.labels == tuple(label.swapcase() for label in start.labels)
    heads = setup.initial_params()["heads"], start.params["heads"]
    np.testing.assert_array_equal(*(head["classifier"]["kernel"] for head in heads))


def test_numbers_do_not_mean_an_order_that_only_the_alphabet_gave(tmp_path):
    start = bertjax.load(NAMED)
    names = ["ok", "fraud", "unsure", "other"][: len(start.labels)]
    dataclasses.replace(start, task=trained_on(names)[0]).save(tmp_path / "model")
    model = bertjax.load(tmp_path / "model")
    rows = [(text, names.index(one["label"])) for text, one in zip(TEXTS, model.predict(TEXTS), strict=True)]
    for keys in {}, {"task": "multilabel"}:
        with pytest.raises(BertjaxError, match=r"only sorted; list the names in data\.labels"):
            model.evaluate(rows, keys)
    assert model.evaluate(rows, {"data.labels": names})["accuracy"] == 1
    assert trained_on(names, previous=model.task)[0].alphabetical
    declared = trained_on(names, {"data.labels": sorted(names)})[0]
    assert declared.targets([Record("a", "1", "")])["label"].tolist() == [1]


def test_a_mark_that_may_be_a_class_is_neither_dropped_nor_guessed():
    labels = [0, 1, 2] * 10 + [-1] * 4
    with pytest.raises(BertjaxError, match=r"-1 is on 4 of the 34 rows.*list the classes in data\.labels"):
        trained_on(labels)
    assert len(trained_on(labels, {"data.labels": ["-1", "0", "1", "2"]})[1]) == 34
    task, classes = trained_on(labels, {"data.labels": ["0", "1", "2"]})
    assert len(classes) == 30
    rows = [Listed([("a", label) for label in [0, 1, 2, -1] * 2])]
    with pytest.raises(BertjaxError, match=r"not among the model's classes.*data\.labels"):
        task.examples(rows, DataConfig())
    assert len(task.examples(rows, DataConfig(labels=task.labels))) == 6


def test_lists_of_labels_do_not_become_classes():
    cells = ["['a', 'b']", "['b']"]
    with pytest.raises(BertjaxError, match="set task=multilabel"):
        trained_on(cells)
    assert trained_on(cells, kind=Multilabel)[1] == [[1, 1], [0, 1]]
    assert trained_on(cells, {"data.labels": cells})[1] == [0, 1]
