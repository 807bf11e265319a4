import json

import numpy as np

from tests.support.helpers import REFERENCE, TOPICS, WORDS

BERT = REFERENCE / "hf-safetensors/model"
COSINE, RELATION, MGIMN = CASES = [
    REFERENCE / f"modelscope-faq-{name}" for name in ("protonet-cosine", "protonet-relation-attn", "mgimnnet")
]
REQUEST = json.loads((COSINE / "request.json").read_text())
TEXTS, LABELS = ([example[key] for example in REQUEST["support_set"]] for key in ("text", "label"))


def random_request(queries, sizes, seed=0):
    rng = np.random.default_rng(seed)

    def text():
        return " ".join(rng.choice(WORDS + TOPICS, rng.integers(1, 9)))

    support = [{"text": text(), "label": label} for label, size in enumerate(sizes) for _ in range(size)]
    return {"query_set": [text() for _ in range(queries)], "support_set": support}


def assert_same_response(actual, expected, atol=1e-5):
    assert actual.keys() == {"output"}
    for ours, theirs in zip(actual["output"], expected["output"], strict=True):
        assert [one["label"] for one in ours] == [one["label"] for one in theirs]
        np.testing.assert_allclose([one["score"] for one in ours], [one["score"] for one in theirs], atol=atol, rtol=0)
