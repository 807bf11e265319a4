"""The recipe of configs/faq.toml, as one call, and self-training."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bertjax.base.notices import notice
from bertjax.core.data_config import Listed
from bertjax.inference.model import Model
from bertjax.retrieval.faq.support_sets import SELF_TRAINING, name_of
from bertjax.training.train import train

_MOST_PSEUDO_LABELLED = 20  # for each label

Pairs = Sequence[tuple[str, str]]


def recipe(width: int) -> dict[str, Any]:
    """For an encoder of this hidden size."""
    return {
        "task": "faq",
        "train.epochs": 9,
        "train.batch_size": 150,
        "train.learning_rate": 3e-4 * min(384 / width, 1),
        "train.keep_start": 0.5,
        "faq.temperature": 0.07,
        "faq.label_names": True,
    }


def tuned(model: Model, examples: Pairs, answered: Pairs, overrides: Mapping[str, Any]) -> Model:
    """`answered` are the questions that self-training has labelled."""
    sources = [Listed(examples, "the examples", labelled=True)]
    sources += [Listed(answered, SELF_TRAINING, labelled=True)] if answered else []
    compute = {f"compute.{key}": value for key, value in vars(model.compute).items()}
    with tempfile.TemporaryDirectory() as scratch:
        run = {"model": model, "data.train": sources, "output": scratch}
        return train(recipe(model.config.hidden_size) | compute | run, overrides)


def pseudo_labelled(
    questions: Sequence[str], answers: Sequence[Mapping[str, Any]], known: Collection[str]
) -> list[tuple[str, str]]:
    """For each label, some of the surer half of the new questions that get it as their answer."""
    found = defaultdict(list)
    for question, answer in zip(questions, answers, strict=True):
        if answer["label"] is not None and question not in known:
            margin = answer["score"] - answer["ranking"][-1]["score"]
            found[name_of(answer["label"])].append((margin / max(abs(answer["score"]), 1e-6), question))
    examples = []
    for label, candidates in found.items():
        surer = sorted(candidates, reverse=True)[: (len(candidates) + 1) // 2]
        # Evenly spaced, as the very surest only repeat the examples.
        places = np.linspace(0, len(surer) - 1, min(len(surer), _MOST_PSEUDO_LABELLED)).round().astype(int)
        examples += [(surer[place][1], label) for place in places]
    notice(f"self-training takes {len(examples):,} of the {len(questions):,} unlabelled questions")
    return examples
