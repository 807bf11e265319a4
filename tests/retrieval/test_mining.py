import numpy as np

from bertjax.retrieval import mining


class Index:
    """Every query ranks the documents in their order."""

    def __init__(self, texts):
        self.texts, self.searches = texts, []

    def __len__(self):
        return len(self.texts)

    def search(self, queries, top_k):
        self.searches.append((len(queries), top_k))
        return [[{"text": text, "score": -at} for at, text in enumerate(self.texts[:top_k])] for _ in queries]


def test_a_large_group_gets_its_negatives_without_taking_the_other_anchors_as_deep(monkeypatch):
    monkeypatch.setattr(mining, "_HITS_AT_ONCE", 256)
    index = Index([f"document {at}" for at in range(400)])
    pairs = [("help", text) for text in index.texts[:300]] + [(f"query {at}", index.texts[0]) for at in range(100)]
    mined = list(mining.mine(index, pairs, mining.Mining(negatives=2, max_rank=5)))
    assert [one["negatives"] for one in mined] == [index.texts[300:302]] * 300 + [index.texts[1:3]] * 100
    hits = np.prod(index.searches, axis=1)
    assert hits.max() == 512 and hits.sum() == 512 + 100 * 8
