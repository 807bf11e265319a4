"""The task's own loss, and the distance from the teacher. Evaluation and the saved model know only the first."""

from collections.abc import Callable

import jax
import optax

from bertjax.core.batch import Array, Batch
from bertjax.core.run_config import DistillConfig
from bertjax.core.schema import Params
from bertjax.nn.outputs import Outputs
from bertjax.nn.pooling import normalize
from bertjax.tasks.contrastive import Targets, imitate
from bertjax.tasks.embed import Embed
from bertjax.tasks.weighting import Losses


def _divergence(own: Array, teacher: Array) -> Array:
    return optax.kl_divergence(jax.nn.log_softmax(own), jax.nn.softmax(teacher))


def _binary(own: Array, teacher: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(own, jax.nn.sigmoid(teacher)).mean(-1)


# By task: how far the student's logits are from the teacher's.
_DISTANCES: dict[str, Callable[[Array, Array], Array]] = {
    "classify": _divergence,
    "tag": _divergence,
    "multilabel": _binary,
    "rerank": _binary,
    "regress": lambda own, teacher: ((own - teacher) ** 2).mean(-1),
}


def of_logits(
    task: str, own: Losses, settings: DistillConfig, outputs: Outputs, batch: Batch, heads: Params
) -> dict[str, Array]:
    temperature, wanted = settings.temperature, batch.targets["teacher_logits" if task == "tag" else "teacher"]
    # The square keeps the gradient's size the same at any temperature (Hinton et al. 2015).
    distance = _DISTANCES[task](outputs.logits / temperature, wanted / temperature) * temperature**2
    has_labels = batch.weights.keys() != {"teacher"}
    return _mixed(own(outputs, batch, heads) if has_labels else {}, distance, settings)


def of_vectors(
    task: Embed, settings: DistillConfig, vectors: Array, batch: Batch, most: int | None = None
) -> dict[str, Array]:
    def distance(vectors: Array, own: Targets) -> Array:
        if settings.match == "scores":
            return imitate(vectors, own, task.temperature, settings.temperature)
        return 1 - (normalize(vectors) * normalize(own["teacher"][:, : vectors.shape[-1]])).sum(-1)

    has_pairs = batch.targets.keys() & {"meaning", "score"}
    own = task.compare(vectors, batch, most) if has_pairs else {}
    return _mixed(own, task.over_widths(distance, vectors, batch, most), settings)


def _mixed(own: dict[str, Array], distance: Array, settings: DistillConfig) -> dict[str, Array]:
    return {name: (1 - settings.weight) * loss for name, loss in own.items()} | {"teacher": settings.weight * distance}
