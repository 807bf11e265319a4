"""Distillation by the logits of a whole text, which the other kinds adapt."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from bertjax.base.errors import BertjaxError, some
from bertjax.core.batch import Array, Batch
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.model_config import Pooling
from bertjax.core.run_config import DistillConfig, RunConfig
from bertjax.core.schema import Params, widths
from bertjax.core.task import Record
from bertjax.data.sequences import Sequences
from bertjax.nn.outputs import Outputs
from bertjax.tasks.base import OtherLosses, Task
from bertjax.tasks.labels import folded
from bertjax.tasks.output import Output

if TYPE_CHECKING:
    from bertjax.inference.model import Model

Distance = Callable[[Array, Array], Array]
_RECORDS_AT_ONCE = 16384


def softmax_divergence(student: Array, teacher: Array) -> Array:
    """Measure logits of classes that exclude one another."""
    return optax.kl_divergence(jax.nn.log_softmax(student), jax.nn.softmax(teacher))


def sigmoid_cross_entropy(student: Array, teacher: Array) -> Array:
    """Measure logits that each say yes or no."""
    return optax.sigmoid_binary_cross_entropy(student, jax.nn.sigmoid(teacher)).mean(-1)


def squared_error(student: Array, teacher: Array) -> Array:
    """Measure outputs that are plain numbers."""
    return ((student - teacher) ** 2).mean(-1)


@dataclass(frozen=True)
class Distillation:
    """How a task learns from a teacher of the same task: by the distance between their logits for each text.

    Args:
        distance: `distance(student_logits, teacher_logits)` gives one loss for each sequence. By default it is the
            divergence between their softmaxes.

    Examples:
        >>> def distillation(self):
        ...     return bertjax.Distillation(lambda student, teacher: ((student - teacher) ** 2).mean(-1))
    """

    distance: Distance = softmax_divergence

    def adapt_teacher(self, task: Task, teacher: "Model", run: RunConfig) -> "Model":
        """Return the teacher as it will be asked, or refuse it. `task` is a default instance."""
        if teacher.task is None or teacher.task.name != task.name:
            raise BertjaxError(f"{run.distill.teacher} cannot teach: it must have a head for {task.name}")
        if run.distill.match == "vectors":
            raise BertjaxError("distill.match=vectors needs task=embed, and an embedder as the teacher")
        return teacher

    def previous_task(self, teacher: "Model") -> Task | None:
        """Return the task whose fields, such as its labels, the student takes over. None keeps the student's own."""
        return teacher.task

    def check_student(self, task: Any, teacher: "Model", pooling: Pooling, width: int, run: RunConfig) -> None:
        """Refuse a student, of this pooling and hidden size, that could not imitate the teacher."""
        labels = getattr(task, "labels", ())
        if list(map(folded, labels)) != list(map(folded, teacher.labels)):
            raise BertjaxError(f"the data has labels that the teacher lacks; it knows {some(teacher.labels)}")
        if getattr(task, "windows", False):
            raise BertjaxError(f"a teacher labels whole texts, so distil without {task.name}.windows")

    def read_unlabelled(self, task: Task, files: Inputs, data: DataConfig) -> Iterator[Record]:
        """Yield the records that only the teacher speaks for."""
        return iter(task.read(files, data, labelled=False))

    def label(self, task: Task, dataset: Any, teacher: "Model") -> Sequences:
        """Return the data set with what the teacher says of it, as the target `teacher`."""
        logits = classifier_logits(teacher, dataset.records)
        return dataclasses.replace(dataset, targets={**dataset.targets, "teacher": logits})

    def student(self, task: Task, settings: DistillConfig) -> Task:
        """Return the task under a mixture of its own losses and the distance from the teacher."""
        return LogitStudent(task, settings, self.distance, "teacher")


@dataclass(frozen=True)
class LogitStudent(OtherLosses):
    """A task that also learns to give the teacher's logits."""

    settings: DistillConfig
    distance: Distance
    target: str
    """The target that holds the teacher's logits."""

    def losses(self, outputs: Outputs, batch: Batch, heads: Params) -> dict[str, Array]:
        temperature = self.settings.temperature
        distance = self.distance(outputs.logits / temperature, batch.targets[self.target] / temperature)
        # The square keeps the gradient's size the same at any temperature (Hinton et al. 2015).
        distance = distance * temperature**2
        has_labels = batch.weights.keys() != {"teacher"}
        own_losses = self.task.losses(outputs, batch, heads) if has_labels else {}
        return mixed(own_losses, distance, self.settings)


def classifier_logits(model: "Model", records: Iterable[Record]) -> np.ndarray:
    """Return the `[records, classes]` logits of the model's classifier."""
    task = model.checked_task()
    return model.predictor(Output.logits(task)).array(records, widths(task.heads)["classifier"])


def mixed(own_losses: dict[str, Array], distance: Array, settings: DistillConfig) -> dict[str, Array]:
    """Give the teacher `distill.weight` of the loss, and the labels the rest."""
    losses = {name: (1 - settings.weight) * loss for name, loss in own_losses.items()}
    return losses | {"teacher": settings.weight * distance}


def refuse_copies(run: RunConfig) -> None:
    """Refuse perturbed copies, for a task whose labels would not fit them."""
    if run.distill.copies:
        raise BertjaxError(f"distill.copies is not for task={run.task}; add unlabelled text to data.train instead")


def in_chunks(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    """Yield the records in pieces that a teacher tokenizes and labels at once."""
    for first in range(0, len(records), _RECORDS_AT_ONCE):
        yield records[first : first + _RECORDS_AT_ONCE]
