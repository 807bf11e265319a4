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
    """Return the config keys that tune an encoder of this hidden size."""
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
    """Return the model tuned on the examples, and on the questions that self-training has `answered`."""
    sources = [Listed(examples, "the examples", labelled=True)]
    if answered:
        sources.append(Listed(answered, SELF_TRAINING, labelled=True))
    compute = {f"compute.{key}": value for key, value in vars(model.compute).items()}
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"model": model, "data.train": sources, "output": scratch}
        return train(recipe(model.config.hidden_size) | compute | keys, overrides)


def pseudo_labelled(
    questions: Sequence[str], answers: Sequence[Mapping[str, Any]], known: Collection[str]
) -> list[tuple[str, str]]:
    """Give each label up to 20 new questions, from the surer half of those that got it as their answer."""
    candidates_by_label = defaultdict(list)
    for question, answer in zip(questions, answers, strict=True):
        if answer["label"] is not None and question not in known:
            margin = answer["score"] - answer["ranking"][-1]["score"]
            confidence = margin / max(abs(answer["score"]), 1e-6)
            candidates_by_label[name_of(answer["label"])].append((confidence, question))
    examples = []
    for label, candidates in candidates_by_label.items():
        surest_first = [question for _, question in sorted(candidates, reverse=True)]
        surer = surest_first[: (len(candidates) + 1) // 2]
        # Evenly spaced, as the very surest only repeat the examples.
        places = np.linspace(0, len(surer) - 1, min(len(surer), _MOST_PSEUDO_LABELLED)).round().astype(int)
        examples += [(surer[place], label) for place in places]
    notice(f"self-training takes {len(examples):,} of the {len(questions):,} unlabelled questions")
    return examples
