import jax.numpy as jnp
import numpy as np
import pytest

from bertjax import Batch, Model, Outputs
from bertjax.core.run_config import DistillConfig, read_run_config
from bertjax.run import distillation
from bertjax.tasks.classify import Classify
from tests.support.helpers import TINY, TOKENIZER, featurizer, random_params

TASK = Classify(("card", "refund"))


def test_the_losses_are_hintons():
    """At temperature 2 the student says 50% and 50%, and the teacher 75% and 25%."""
    batch = Batch(*[None] * 5, targets={"label": np.array([0]), "teacher": np.float32([[2 * np.log(3), 0]])})
    settings = DistillConfig(temperature=2, weight=0.75)
    losses = distillation.losses(TASK, settings, Outputs(None, logits=jnp.zeros((1, 2))), batch, {})
    divergence = 0.75 * np.log(0.75 / 0.5) + 0.25 * np.log(0.25 / 0.5)
    assert [float(losses[name][0]) for name in ("label", "teacher")] == pytest.approx(
        [0.25 * np.log(2), 0.75 * 4 * divergence], rel=1e-5
    )


def test_a_perturbed_copy_learns_from_the_teacher_alone():
    teacher = Model(TINY, random_params(TINY, TASK.heads), TOKENIZER, TASK)
    run = read_run_config({"data.train": [("my card", "card"), ("a refund", "refund")], "distill.copies": 1})
    dataset = distillation.dataset(TASK, teacher, run, featurizer())
    assert dataset.weights.keys() == {"label"} and dataset.weights["label"].tolist() == [1, 1, 0, 0]
    expected = teacher(**teacher.tokenize(["my card", "a refund"])).logits
    np.testing.assert_allclose(dataset.targets["teacher"][:2], expected, atol=1e-5)
