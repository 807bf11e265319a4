import json

import pytest

from bertjax import BertjaxError, DataConfig
from bertjax.core.data_config import Listed
from bertjax.core.run_config import read_run_config
from bertjax.tasks.tag import Tag
from tests.support.helpers import featurizer

TEXT = "\U0001f600 Ada in Rome"
RANGES = [[2, 5, "PER"], [9, 13, "LOC"]]
OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in RANGES]


def regions(shift=0):
    return [{"start": a + shift, "end": b + shift, "text": TEXT[a:b], "labels": [label]} for a, b, label in RANGES]


def annotation(values, **fields):
    return {"result": [{"type": "relation"}, *({"type": "labels", "value": one} for one in values)], **fields}


def studio(*annotations):
    return {"id": 7, "data": {"text": TEXT}, "annotations": list(annotations)}


def read(path):
    return list(Tag().read([path], DataConfig(), labelled=True))


@pytest.mark.parametrize("name", ["array.json", "lines.jsonl"])
@pytest.mark.parametrize(
    "record",
    [
        studio(annotation(regions()), annotation([], was_cancelled=True)),
        studio(annotation(regions(shift=1), ground_truth=True), annotation([])),
        {"text": TEXT, "label": regions(), "annotator": 1, "annotation_id": 1},
        {"text": TEXT, "ents": OBJECTS, "tokens": [{"id": 0, "start": 0, "end": 1}]},
        [TEXT, {"entities": RANGES}],
        {"classes": ["PER", "LOC"], "annotations": [[TEXT, {"entities": RANGES}], None]},
    ],
)
def test_exports_give_the_entities_of_a_plain_file(tmp_path, name, record):
    file = tmp_path / name
    file.write_text(json.dumps([record] * 2, indent=1) if name == "array.json" else f"{json.dumps(record)}\n" * 2)
    assert [(one.text.text, list(map(list, one.label))) for one in read(str(file))] == [(TEXT, RANGES)] * 2


def test_other_shapes_of_export(tmp_path):
    def written(record):
        (tmp_path / "a.json").write_text(json.dumps([record]))
        return str(tmp_path / "a.json")

    tokens = [{"orth": "Ada", "ner": "U-PER"}, {"orth": "sang", "ner": "O"}]
    assert read(written({"paragraphs": [{"sentences": [{"tokens": tokens}]}]}))[0].label == ("U-PER", "O")
    assert read(written({"text": TEXT, "annotator": 1, "annotation_id": 1}))[0].label == ()
    assert len(read(Listed([(TEXT, {"entities": RANGES})]))[0].label) == 2
    with pytest.raises(BertjaxError, match=r"a\.json:1: the task has no annotation"):
        read(written(studio()))
    with pytest.raises(BertjaxError, match="only in part"):
        read(written(studio({"result": 1})))
    (tmp_path / "a.spacy").write_bytes(b"x\x9c")
    with pytest.raises(BertjaxError, match="to_json"):
        read(str(tmp_path / "a.spacy"))


@pytest.mark.parametrize(
    "count",
    [
        len,
        lambda text: len(text.replace("\r\n", "\n")),
        lambda text: len(text.encode("utf-16-le")) // 2,
        lambda text: len(text.replace("\r\n", "\n").encode("utf-16-le")) // 2,
        lambda text: len(text.encode()),
    ],
)
def test_offsets_are_counted_so_that_they_meet_their_mentions(count):
    text = "\U0001f600\r\n\r\nZoë\r\nin New\r\nYork"
    ranges = [(5, 8, "PER"), (13, 22, "LOC")]
    spans = [
        {"start": count(text[:a]), "end": count(text[:b]), "text": text[a:b].replace("\r\n", "\\n"), "label": label}
        for a, b, label in ranges
    ]
    assert list(read(Listed([(text, spans)]))[0].label) == ranges


def test_offsets_that_miss_their_mention_are_refused():
    with pytest.raises(BertjaxError, match="from 6 to 9 is 'in ', and not its mention 'Ada'"):
        read(Listed([(TEXT, [{"start": 6, "end": 9, "text": "Ada", "label": "PER"}])]))


@pytest.mark.parametrize(
    "record",
    [
        {"paragraphs": [{"sentences": [{"tokens": [{"orth": "Ada", "ner": "-"}, {"orth": "sang", "ner": "O"}]}]}]},
        {"paragraphs": [{"sentences": [{"tokens": [{"orth": "Ada"}]}]}]},
        ["Ada sang", {"entities": [None, "O"]}],
        ["Ada sang", {"words": ["Ada", "sang"], "entities": ["U-PER", "-"]}],
        ["Ada sang", {"entities": [[0, 3, "!LOC"]]}],
        {"tokens": ["Ada", "sang"], "ner_tags": [-100, 0]},
    ],
)
def test_an_unknown_tag_is_no_class(tmp_path, record):
    (tmp_path / "a.json").write_text(json.dumps([record]))
    with pytest.raises(BertjaxError, match="is unknown"):
        read(str(tmp_path / "a.json"))


def test_a_hyphen_may_be_a_part_of_speech():
    assert read(Listed([(["well", "-"], ["RB", "-"])]))[0].label == ("RB", "-")


def test_of_overlapping_entities_the_longest_stays(capsys):
    run = read_run_config(
        {"data.train": [("my card is a refund", [(0, 2, "Y"), (0, 10, "X"), (8, 12, "Y"), (13, 19, "Y")])]}
    )
    dataset = Tag(labels=("O", "B-X", "I-X", "B-Y")).dataset(run.data.train, run, featurizer())
    assert dataset.records[0].label == ["B-X", "I-X", "I-X", "O", "B-Y"]
    assert "left out 2 entities" in capsys.readouterr().err
