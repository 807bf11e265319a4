import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError
from bertjax.core.data_config import DataConfig
from bertjax.tasks.labels import choose_labels, given_labels, match_labels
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
