"""The teacher of a distillation: what it says of the training data, and what its student inherits."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, status
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Params
from bertjax.core.task import Featurizer, Record
from bertjax.data.joining import join
from bertjax.data.sequences import Sequences
from bertjax.inference.loading import load
from bertjax.inference.model import Model
from bertjax.readers.columns import MissingColumn
from bertjax.tasks.base import Task
from bertjax.tasks.distill.base import Distillation
from bertjax.tasks.distill.copies import perturbed


@dataclass(frozen=True)
class Teacher:
    model: Model
    distillation: Distillation

    def sort_sources(self, task: Task, data: DataConfig) -> tuple[Inputs, Inputs]:
        """Return the entries of `data.train` that have labels, and those that have only texts."""
        labelled: list[str | Listed] = []
        unlabelled: list[str | Listed] = []
        for source in data.train:
            try:
                next(iter(task.read([source], data, labelled=True)), None)
                labelled.append(source)
            except MissingColumn as error:
                next(self.read_unlabelled(task, [source], data), None)  # it may be the text's column that is missing
                if data.label and len(unlabelled) + 1 == len(data.train):  # no file has the column that was asked for
                    raise
                notice(f"{source} is taken as unlabelled, so only the teacher speaks for it ({error})")
                unlabelled.append(source)
        return tuple(labelled), tuple(unlabelled)

    def read_unlabelled(self, task: Task, files: Inputs, data: DataConfig) -> Iterator[Record]:
        for source in files:
            if isinstance(source, Listed) and source.is_read:
                yield from source.items
            else:
                yield from self.distillation.read_unlabelled(task, [source], data)

    def dataset(
        self, task: Task, labelled: Inputs, unlabelled: Inputs, config: RunConfig, featurizer: Featurizer
    ) -> Sequences:
        """Return the examples, the unlabelled texts and perturbed copies of both, each with the teacher's answer."""
        examples = task.examples(labelled, config.data) if labelled else []
        texts = list(self.read_unlabelled(task, unlabelled, config.data))
        if not (examples or texts):
            raise BertjaxError("there are no texts in data.train")

        parts = []
        if examples:
            copies = perturbed(examples, config.distill.copies, config.train.seed)
            part = task.with_targets(task.featurize(examples + copies, featurizer))
            if "label" in part.targets:  # a copy's own label has no weight
                is_original = np.arange(len(examples) + len(copies)) < len(examples)
                part = dataclasses.replace(part, weights={"label": is_original})
            parts.append(part)
        if texts:
            copies = perturbed(texts, config.distill.copies, config.train.seed)
            parts.append(task.featurize(texts + copies, featurizer))

        status(f"the teacher is labelling {sum(len(part.records) for part in parts):,} examples")
        parts = [self.distillation.label(task, part, self.model) for part in parts]
        whole = join(parts) if texts else parts[0]
        return _Taught(**{field.name: getattr(whole, field.name) for field in dataclasses.fields(Sequences)})

    def lend_tokenizer(self, student: Checkpoint) -> Checkpoint:
        """Return a student that had no vocabulary, with the teacher's."""
        tokenizer = self.model.tokenizer
        assert tokenizer is not None
        config = dataclasses.replace(student.config, vocab_size=tokenizer.vocab_size)
        return dataclasses.replace(student, config=config, tokenizer=tokenizer, max_length=self.model.max_length)

    def lend_words(self, student: Checkpoint) -> Params:
        """Return the principal components of the teacher's word table, so the student knows words its data lacks."""
        words = self.model.params["encoder"]["embeddings"]["words"]
        words = np.asarray(words, np.float64)[: student.config.vocab_size]
        width = student.config.table_width
        if student.tokenizer is not self.model.tokenizer or width > words.shape[1]:
            return {}
        words = words - words.mean(0)
        table = words @ np.linalg.eigh(words.T @ words).eigenvectors[:, ::-1][:, :width]
        # Well above the fresh position vectors that it is added to.
        table *= 5 * student.config.init_std / table.std()
        return {"encoder": {"embeddings": {"words": table.astype(np.float32)}}}


@dataclass(frozen=True, eq=False)
class _Taught(Sequences):
    def fingerprint(self) -> str:
        """Leave out the teacher's numbers, whose last digits depend on the devices."""
        targets = {name: values for name, values in self.targets.items() if name != "teacher"}
        return Sequences.fingerprint(dataclasses.replace(self, targets=targets))


def load_teacher(task: Task, config: RunConfig, given: Model | None) -> Teacher | None:
    """Open `distill.teacher`, unless the caller has `given` the model itself. `task` is a default instance."""
    if config.distill.teacher is None:
        return None
    distillation = task.distillation()
    if distillation is None:
        raise BertjaxError(f"task={task.name} cannot learn from distill.teacher; train it on its labels alone")
    model = dataclasses.replace(given or load(config.distill.teacher), compute=config.compute)
    if model.tokenizer is None:
        raise BertjaxError(f"{config.distill.teacher} cannot teach: it must have a tokenizer")
    return Teacher(distillation.adapt_teacher(task, model, config), distillation)
