"""A request that is too large is refused before it is tokenized."""

import pytest

from bertjax.server import routes
from bertjax.server.counting import Input, check_size
from bertjax.server.limits import Limits, Refusal
from bertjax.server.service import Service
from bertjax.tasks.choice import Choice
from bertjax.tasks.classify import Classify
from bertjax.tasks.pretrain import Pretrain
from bertjax.tasks.rerank import Rerank
from bertjax.tasks.span import Span
from bertjax.tasks.tag import Tag
from tests.server.conftest import model_for
from tests.support.helpers import TOKENIZER

LIMITS = Limits(max_request_tokens=1000)
LONG = "a, " * 100_000


class Counting:
    """A tokenizer's backend that adds up the characters that it is given."""

    def __init__(self, backend):
        self.backend, self.characters = backend, 0

    def __getattr__(self, name):
        def counted(texts, **options):
            self.characters += len(str(texts))
            return getattr(self.backend, name)(texts, **options)

        return counted if name.startswith("encode_batch") else getattr(self.backend, name)


@pytest.mark.parametrize(
    ("task", "path", "body"),
    [
        (None, "/tokenize", {"inputs": LONG}),
        (Classify(("a", "b")), "/predict", {"inputs": LONG}),
        (Classify(("a", "b")), "/v1/predict", {"inputs": [LONG]}),
        (Tag(labels=("O", "B-X")), "/v1/predict", {"inputs": [LONG]}),
        (Span(), "/v1/predict", {"inputs": [["what", LONG]]}),
        (Rerank(), "/rerank", {"query": LONG, "texts": ["a"] * 100}),
        (Choice(), "/v1/predict", {"inputs": [{"context": LONG, "options": list(map(str, range(100)))}]}),
        (Pretrain(), "/v1/predict", {"inputs": ["[MASK] " * 30] * 2}),
    ],
)
def test_the_work_stops_at_the_limit(task, path, body, monkeypatch):
    service = Service(model_for(task), "tiny", LIMITS)
    monkeypatch.setattr(TOKENIZER, "backend", backend := Counting(TOKENIZER.backend))
    with pytest.raises(Refusal, match="too many tokens"):
        routes.read(service, path, body)
    assert 0 < backend.characters < len(LONG) / 10


def test_what_fits_is_let_through():
    check_size([Input([LONG], cut_at=32)] * 31, TOKENIZER, LIMITS)
    check_size([Input(["password " * 1000], cut_at=None)], TOKENIZER, LIMITS)
    pair = routes.read(Service(model_for(Classify(("a", "b"))), "tiny", LIMITS), "/predict", {"inputs": [LONG, "a"]})
    assert pair.sequences.lengths.tolist() == [32]
