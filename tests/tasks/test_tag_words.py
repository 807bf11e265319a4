"""Entities inside a run of letters."""

import numpy as np
import pytest
import tokenizers

from bertjax.core.tokenizer import Tokenizer, wordpiece
from bertjax.tasks.reports.scores import report_on
from bertjax.tasks.tag import Tag
from tests.support.helpers import featurizer
from tests.tasks.test_tokens import TAG, dataset_of, perfect_tags

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
RUNS = {
    "Thai": "ฉันไป|กรุงเทพ|วันนี้",
    "Lao": "ໄປ|ວຽງຈັນ|ມື້ນີ້",
    "Khmer": "ទៅ|ភ្នំពេញ|ថ្ងៃនេះ",
    "Myanmar": "သူ|ရန်ကုန်|မှာ",
    "Chinese": "我在|北京|工作",
    "Latin in Chinese": "我在|Google|工作",
    "Japanese": "これは|トヨタ|です",
    "Arabic": "وب|مصر|نا",
    "Hebrew": "וב|ירושלים|ה",
    "Korean": "신|서울|에서",
    "Amharic": "በ|ኢትዮጵያ|ና",
}


def by_wordpiece(pieces, lowercase=False):
    names = dict.fromkeys([*SPECIAL, *pieces, *(f"##{piece}" for piece in pieces)])
    return wordpiece({name: at for at, name in enumerate(names)}, lowercase=lowercase, split_chinese=False)


def by_sentencepiece(pieces):
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(one, -1.0) for one in [*SPECIAL, "▁", *pieces]], 1))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return Tokenizer(backend)


def mentions(dataset, readout, task=TAG):
    [answer] = task.decode(readout, dataset, None)
    return [entity["text"] for entity in answer["entities"]]


@pytest.mark.parametrize("tokenizer_of", [by_wordpiece, by_sentencepiece])
@pytest.mark.parametrize("language", RUNS)
def test_an_entity_ends_where_its_tokens_do(language, tokenizer_of, capsys):
    before, name, after = pieces = RUNS[language].split("|")
    example = before + name + after, [(len(before), len(before + name), "X")]
    dataset = dataset_of(TAG, [example], tokenizer=tokenizer_of(pieces))
    assert mentions(dataset, perfect_tags(dataset)) == [name] and not capsys.readouterr().err
    assert TAG.metrics(perfect_tags(dataset), dataset)["f1"] == 1


@pytest.mark.parametrize(("name", "piece"), [("Cafe\u0301", "cafe"), ("مصرَ", "مصر")])
def test_a_word_keeps_the_marks_that_the_tokenizer_drops(name, piece):
    dataset = dataset_of(TAG, [(f"{name} a", [(0, len(name), "X")])], tokenizer=by_wordpiece([piece, "a"], True))
    assert mentions(dataset, perfect_tags(dataset)) == [name]


def test_scores_and_the_report_go_by_the_offsets_that_were_given():
    entities = [(0, 3, "X"), (3, 8, "X"), (12, 16, "X"), (12, 23, "X")]  # with a space, in a word, nested, and plain
    dataset = dataset_of(TAG, [("my tracking card refund", entities)])
    readout = perfect_tags(dataset)
    assert mentions(dataset, readout) == ["my", "tracking", "card refund"]
    scores = TAG.metrics(readout, dataset)
    assert (scores["precision"], scores["recall"]) == (2 / 3, 2 / 4)
    again = TAG.with_targets(TAG.featurize(dataset.records, featurizer(32)))  # as for the score without overlap
    assert TAG.metrics(readout, again) == scores
    assert report_on(TAG, readout, dataset)["confusion"] == {"X": {"X": 2, "(none)": 2}, "(none)": {"X": 1}}


@pytest.mark.parametrize("tags", [("B-X", "I-X"), ("S-X", "I-X", "B-X", "E-X")])
def test_what_is_learnt_from_split_words_serves_for_a_whole_text(tags):
    task, tokenizer = Tag(labels=("O", *tags)), by_wordpiece("我在北京")
    split = dataset_of(task, [(["我在", "北京"], ["O", tags[0]])], tokenizer=tokenizer)
    assert [task.labels[at] for at in split.token_targets["tag"][1:-1]] == ["O", "O", tags[0], "I-X"]
    assert mentions(dataset_of(task, [("我在北京", [])], tokenizer=tokenizer), perfect_tags(split), task) == ["北京"]


@pytest.mark.parametrize(("text", "expected"), [("مصر", ["مصر"]), ("서울", ["서울"]), ("中美", ["中", "美"])])
def test_a_second_b_opens_an_entity_only_where_a_space_would_not_have(text, expected):
    dataset = dataset_of(TAG, [(text, [])], tokenizer=by_wordpiece(text))
    ones = np.ones(len(dataset.token_ids), int)
    assert mentions(dataset, {"predicted": ones, "score": ones}) == expected
