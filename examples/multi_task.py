"""One encoder and two heads, trained together: what a message is about, and whether it asks a question.

python examples/multi_task.py [MODEL]
"""

import dataclasses
import sys

import numpy as np
import optax
from flax import linen as nn

import bertjax


class Asks(nn.Module):
    width: int

    @nn.compact
    def __call__(self, outputs, batch):
        x = nn.gelu(nn.Dense(self.width)(outputs.sentence_embedding))
        x = nn.Dropout(0.1, deterministic=not self.has_rng("dropout"))(x)
        return nn.Dense(1)(x)[..., 0]


@bertjax.register_task
@dataclasses.dataclass(frozen=True)
class Triage(bertjax.Task):
    name = "triage"
    labels: tuple[str, ...] = ()
    width: int = 64  # each field is saved with the model, and is a config key: triage.width

    @classmethod
    def for_run(cls, run, previous):
        return cls(tuple(sorted({record.label for record in cls().examples(run.data.train, run.data)})))

    @property
    def heads(self):
        topic = bertjax.Head("classifier", len(self.labels))
        return bertjax.Head("pooler"), topic, bertjax.FlaxHead("asks", Asks(self.width))

    def targets(self, records):
        topics = np.int32([self.labels.index(record.label) for record in records])
        return {"topic": topics, "asks": np.float32(["?" in record.text for record in records])}

    def losses(self, outputs, batch, heads):
        logits, targets = outputs.head_outputs, batch.targets
        return {
            "topic": optax.softmax_cross_entropy_with_integer_labels(logits["classifier"], targets["topic"]),
            "asks": optax.sigmoid_binary_cross_entropy(logits["asks"], targets["asks"]),
        }

    def readout(self, outputs, batch, heads):
        return {"topic": outputs.head_outputs["classifier"].argmax(-1), "asks": outputs.head_outputs["asks"] > 0}

    def metrics(self, readout, dataset):
        return {f"{name}_accuracy": float(np.mean(readout[name] == dataset.targets[name])) for name in readout}

    def decode(self, readout, dataset, featurizer):
        pairs = zip(readout["topic"], readout["asks"], strict=True)
        return [{"topic": self.labels[topic], "asks": bool(asks)} for topic, asks in pairs]


def main(source="google/bert_uncased_L-2_H-128_A-2", steps=150):
    data = {"train": "sample:support_train.csv", "eval": "sample:support_test.csv"}
    run = {"task": "triage", "model": source, "output": "runs/triage", "data": data, "triage.width": 32}
    bertjax.train(run, {"train.steps": steps, "train.learning_rate": 1e-3})

    model = bertjax.load("runs/triage/model")
    print(model.predict(["Where is my parcel?", "I forgot my password."]))
    return model.evaluate(data["eval"])


if __name__ == "__main__":
    print(main(*sys.argv[1:2]))
