"""Put the encoder under a head of your own, and train it in your own Optax loop.

python examples/own_loop.py [MODEL]
"""

import csv
import sys
from importlib import resources

import jax
import numpy as np
import optax
from flax import linen as nn

import bertjax


class AttentiveClassifier(nn.Module):
    """Classifies a learned mix of a text's tokens."""

    config: bertjax.ModelConfig
    classes: int

    @nn.compact
    def __call__(self, input_ids, attention_mask, train=False):
        tokens = bertjax.nn.Encoder(self.config, name="encoder")(input_ids, attention_mask, deterministic=not train)
        mix = nn.softmax(nn.Dense(1, name="attend")(tokens), axis=1, where=attention_mask[..., None] > 0)
        return nn.Dense(self.classes, name="classify")((mix * tokens).sum(1))


def read(name):
    with (resources.files("bertjax") / "samples" / name).open(encoding="utf-8") as file:
        return zip(*[(row["text"], row["label"]) for row in csv.DictReader(file)], strict=True)


def main(source="google/bert_uncased_L-2_H-128_A-2", steps=150):
    model, (texts, labels) = bertjax.load(source), read("support_train.csv")
    names, classes = np.unique(labels, return_inverse=True)
    data = model.tokenize(texts) | {"label": classes}

    module = AttentiveClassifier(model.config, len(names))
    fresh = jax.jit(module.init)(jax.random.key(0), data["input_ids"][:1], data["attention_mask"][:1])["params"]
    params = fresh | {"encoder": model.params["encoder"]}

    def loss_fn(params, batch, key):
        inputs = batch["input_ids"], batch["attention_mask"]
        logits = module.apply({"params": params}, *inputs, train=True, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])

    # The step splits the rows, the parameters and the optimizer's state over all devices.
    step = bertjax.make_step(loss_fn, optax.adamw(optax.linear_schedule(1e-3, 0, steps)))
    state, rng = step.init(params), np.random.default_rng(0)
    for _ in range(steps):
        rows = rng.choice(len(texts), 32, replace=False)
        state, metrics = step(state, {name: values[rows] for name, values in data.items()})

    texts, labels = read("support_test.csv")
    test = model.tokenize(texts)
    logits = jax.jit(module.apply)({"params": state.params}, test["input_ids"], test["attention_mask"])
    accuracy = np.mean(names[logits.argmax(-1)] == labels)
    print(f"last loss {metrics['loss']:.3f}, held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
