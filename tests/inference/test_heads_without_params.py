"""A `FlaxHead` that has no parameters."""

import dataclasses

import numpy as np
import pytest
from flax import linen as nn

import bertjax
from bertjax.core import registry
from tests.support.corpora import NO_LAYERS


class Total(nn.Module):
    def __call__(self, outputs, batch):
        return outputs.sentence_embedding[..., :4].sum(-1)


class Learned(nn.Module):
    @nn.compact
    def __call__(self, outputs, batch):
        return nn.Dense(1)(outputs.sentence_embedding)[..., 0]


@dataclasses.dataclass(frozen=True)
class Count(bertjax.Task):
    name = "count"
    learns: bool = False

    @property
    def heads(self):
        return (bertjax.FlaxHead("words", Learned() if self.learns else Total()),)

    def targets(self, records):
        return {"words": np.float32([len(record.text.split()) for record in records])}

    def losses(self, outputs, batch, heads):
        return {"words": (outputs.head_outputs["words"] - batch.targets["words"]) ** 2}

    def decode(self, readout, dataset, featurizer):
        return [{"words": words} for words in readout["words"].tolist()]


def test_it_trains_saves_and_predicts(classify, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "TASKS", dict(registry.TASKS))
    bertjax.register_task(Count)
    bertjax.train(classify | NO_LAYERS | {"task": "count", "train.steps": 2, "data.eval": []})
    model = bertjax.load(tmp_path / "run/model")
    assert "words" not in model.params.get("heads", {})

    outputs = model(**model.tokenize(["my card"]))
    expected = pytest.approx(float(outputs.sentence_embedding[0, :4].sum()), abs=1e-5)
    assert float(outputs.head_outputs["words"][0]) == expected
    assert model.predict(["my card"]) == [{"words": expected}]

    with pytest.raises(bertjax.BertjaxError, match="the model has no words head"):
        dataclasses.replace(model, task=Count(learns=True)).predict(["my card"])
