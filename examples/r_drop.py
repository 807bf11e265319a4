"""R-Drop (Liang et al. 2021): a classifier whose objective runs the model twice, and makes the two passes agree.

Each pass has its own dropout. The loss is their mean cross-entropy, plus the divergence between their answers.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
import optax

import bertjax


@bertjax.register_task
@dataclass(frozen=True)
class RDrop(bertjax.Task):
    name = "r_drop"
    labels: tuple[str, ...] = ()
    alpha: float = 1.0
    """The weight of the divergence. As a field it is also the config key `r_drop.alpha`."""

    @classmethod
    def for_run(cls, run: bertjax.RunConfig, previous: Self) -> Self:
        records = cls().read(run.data.train, run.data, labelled=True)
        return cls(labels=tuple(sorted({record.label for record in records})))

    @property
    def heads(self) -> tuple[bertjax.Head, ...]:
        return bertjax.Head("pooler"), bertjax.Head("classifier", len(self.labels))

    def targets(self, records: Sequence[bertjax.Record]) -> dict[str, np.ndarray]:
        return {"label": np.array([self.labels.index(record.label) for record in records], np.int32)}

    def objective(self, model: bertjax.Network, params: Any, batch: bertjax.Batch, key: jax.Array) -> dict[str, Any]:
        first_key, second_key = jax.random.split(key)
        first = jax.nn.log_softmax(model.apply(params, batch, dropout_key=first_key).logits)
        second = jax.nn.log_softmax(model.apply(params, batch, dropout_key=second_key).logits)

        labels = batch.targets["label"]
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels
        mean_loss = (cross_entropy(first, labels) + cross_entropy(second, labels)) / 2
        divergence = optax.losses.kl_divergence_with_log_targets
        disagreement = (divergence(first, second) + divergence(second, first)) / 2
        return {"label": mean_loss + self.alpha * disagreement}

    def metrics(self, readout: dict[str, np.ndarray], dataset: bertjax.Sequences) -> dict[str, float]:
        return {"accuracy": float(np.mean(readout["logits"].argmax(-1) == dataset.targets["label"]))}

    def decode(
        self, readout: dict[str, np.ndarray], dataset: bertjax.Sequences, featurizer: bertjax.Featurizer
    ) -> Iterator[dict[str, str]]:
        for best in readout["logits"].argmax(-1):
            yield {"label": self.labels[best]}


def main(source: str = "google/bert_uncased_L-2_H-128_A-2", steps: int = 150) -> dict[str, float]:
    data = {"train": "sample:support_train.csv", "eval": "sample:support_test.csv"}
    run = {"task": "r_drop", "model": source, "output": "runs/r_drop", "data": data}
    model = bertjax.train(run, {"train.steps": steps, "train.learning_rate": 1e-3})
    print(model.predict(["Where is my parcel?", "I forgot my password."]))
    return model.evaluate(data["eval"])


if __name__ == "__main__":
    print(main(*sys.argv[1:2]))
