"""Answers and scores are those of the tools that people compare with."""

import numpy as np
import pytest

import bertjax
from bertjax.formats import hub
from bertjax.tasks import metrics

pytestmark = pytest.mark.interop
TAGGER, RERANKER = "dslim/bert-base-NER", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Wolfgang Przybylski left  Düsseldorf for São Paulo, where Nestlé's U.S.-born chief met him.",
    "The Franco-German talks at the United Nations in New York City cost £5m.",
    "東京 and Kyoto 😀 are in Japan\nsays Haruki Murakami",
    "nothing to see here",
]


def test_entities_are_the_pipelines(torch):
    theirs = torch("entities", folder=hub.locate(TAGGER), texts=TEXTS)
    answers = bertjax.load(TAGGER).predict(TEXTS)
    ours = [(index, one) for index, answer in enumerate(answers) for one in answer["entities"]]
    assert [f"{index} {one['start']} {one['end']} {one['label']}" for index, one in ours] == list(theirs["entities"])
    np.testing.assert_allclose([one["score"] for _, one in ours], theirs["scores"], atol=1e-4)
    assert len(ours) >= 10


def test_reranking_is_sentence_transformers(torch):
    query = "Who wrote about Japan?"
    theirs = torch("rerank", folder=hub.locate(RERANKER), query=query, passages=TEXTS)["scores"]
    ours = bertjax.load(RERANKER).rerank(query, TEXTS)
    assert [one["index"] for one in ours] == np.argsort(-theirs).tolist()
    np.testing.assert_allclose([one["score"] for one in ours], -np.sort(-theirs), atol=1e-4)


@pytest.mark.parametrize("prefixes", ["I", "BI", "BIES"])
def test_entity_scores_are_seqevals(torch, prefixes):
    rng = np.random.default_rng(0)
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("PER", "creative-work"))]
    lengths = rng.integers(1, 9, 500)
    predicted, actual = ([rng.choice(tags, length).tolist() for length in lengths] for _ in range(2))
    ours = metrics.tagging(predicted, actual)
    for name, value in torch("entity_scores", predicted=predicted, actual=actual).items():
        assert ours[name] == pytest.approx(value, abs=1e-12)


def test_answer_scores_are_squads(tensorflow):
    rng = np.random.default_rng(0)

    def phrase():
        return " ".join(rng.choice(["The", "a", "cat", "Cat,", "the-end", "1,000", "é", "“x”"], rng.integers(4)))

    predicted, actual = [phrase() for _ in range(500)], [[phrase() for _ in range(n % 3)] for n in range(500)]
    ours = metrics.answering(predicted, actual)
    for name, value in tensorflow("answer_scores", predicted=predicted, actual=actual).items():
        assert ours[name] == pytest.approx(value, abs=1e-12)
