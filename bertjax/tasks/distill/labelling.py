"""The examples, with what the teacher says of each as the target `teacher`."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import heads_in
from bertjax.core.task import Featurizer, Record
from bertjax.data.joining import join
from bertjax.data.sequences import Sequences
from bertjax.data.windows import Windows
from bertjax.inference.model import Model
from bertjax.inference.predictor import Output
from bertjax.tasks.base import Task
from bertjax.tasks.contrastive import ANCHOR, UNPAIRED
from bertjax.tasks.distill.copies import perturbed
from bertjax.tasks.distill.teacher import is_reranker, read_unlabelled
from bertjax.tasks.embed import Embed
from bertjax.tasks.rerank import as_one_logit
from bertjax.tasks.tag_words import first_tokens

_RECORDS_AT_ONCE = 16384


def dataset(task: Task, teacher: Model, run: RunConfig, featurizer: Featurizer, unlabelled: Inputs = ()) -> Sequences:
    """The examples, any unlabelled texts, and perturbed copies of both. A copy's own label has no weight."""
    originals = task.examples(run.data.train, run.data) if run.data.train else []
    texts = list(read_unlabelled(task, unlabelled, run.data)) if unlabelled else []
    labelled, texts = (own + perturbed(own, run.distill.copies, run.train.seed) for own in (originals, texts))
    if not labelled + texts:
        raise BertjaxError("there are no texts in data.train")
    parts = [task.with_targets(task.featurize(labelled, featurizer))] if labelled else []
    if labelled and "label" in parts[0].targets:
        parts[0] = dataclasses.replace(parts[0], weights={"label": np.arange(len(labelled)) < len(originals)})
    parts += [task.featurize(texts, featurizer)] if texts else []
    status(f"the teacher is labelling {len(labelled) + len(texts):,} examples")
    label = _LABELLERS.get(task.name, _with_logits)
    parts = [label(part, teacher) for part in parts]
    whole = join(parts) if texts else parts[0]
    return _Taught(**{field.name: getattr(whole, field.name) for field in dataclasses.fields(Sequences)})


@dataclass(frozen=True, eq=False)
class _Taught(Sequences):
    def fingerprint(self) -> str:
        """Without the teacher's numbers, whose last digits depend on the devices."""
        targets = {name: values for name, values in self.targets.items() if name != "teacher"}
        return Sequences.fingerprint(dataclasses.replace(self, targets=targets))


def _with_logits(data: Sequences, teacher: Model) -> Sequences:
    return dataclasses.replace(data, targets={**data.targets, "teacher": teacher._logits(data.records)})


def _with_word_logits(data: Windows, teacher: Model) -> Sequences:
    """Each word gets the logits of the teacher's word in which it starts, so the two may tokenize differently."""
    logits = np.zeros((len(data.token_ids), len(teacher.labels)), np.float32)
    is_taught = np.zeros(len(data.token_ids), bool)
    said = itertools.chain.from_iterable(_word_logits(records, teacher) for records in _chunks(data.records))
    for index, (passage, (ends, theirs)) in enumerate(zip(data.passages, said, strict=True)):
        words, firsts = np.full(len(passage.body), -1), first_tokens(passage)
        words[firsts] = np.searchsorted(ends, passage.spans[firsts, 0], "right").clip(max=len(ends) - 1)
        for window in data.windows_of(index):
            own = words[window.part]
            is_taught[window.body] = own >= 0
            logits[window.body][own >= 0] = theirs[own[own >= 0]]
    token_targets = {**data.token_targets, "teacher": np.where(is_taught, 0, -1).astype(np.int32)}
    return dataclasses.replace(data, token_targets=token_targets, token_vectors={"teacher_logits": logits})


def _word_logits(records: Sequence[Record], teacher: Model) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each record, where its words end, and their logits."""
    task = teacher._task_with_heads()
    windows: Any = task.featurize(records, teacher._featurizer(DataConfig()))
    logits = teacher._runner.sweep(teacher._placed_params, Output("logits", task.heads), windows).readout["logits"]
    firsts = list(map(first_tokens, windows.passages))
    return [(windows.passages[at].spans[own, 1], logits[windows.best_places(at)[own]]) for at, own in enumerate(firsts)]


def _with_scores_or_vectors(data: Sequences, teacher: Model) -> Sequences:
    if "role" not in data.targets:
        count = len(data.lengths)
        alone = {"example": np.arange(1, count + 1, dtype=np.int32), "role": np.full(count, UNPAIRED, np.int32)}
        data = dataclasses.replace(data, targets=alone, weights={"example": np.zeros(count, bool)})
    if not is_reranker(teacher):
        return dataclasses.replace(data, targets={**data.targets, "teacher": _vectors(data.records, teacher)})
    is_anchor, has_choice = data.targets["role"] == ANCHOR, np.diff(data.record_offsets)[data.owners] > 2
    if not has_choice.any():
        raise BertjaxError("a reranker teaches by ranking a pair's negatives, and these have none; see `bertjax mine`")
    scores = np.zeros(len(data.lengths), np.float32)
    pairs = (one._replace(text=(one.text[0], other)) for one in data.records for other in one.text[1:])
    scores[~is_anchor] = as_one_logit(teacher._logits(pairs))[:, 0]
    weights = {**data.weights, "teacher": is_anchor & has_choice}
    return dataclasses.replace(data, targets={**data.targets, "teacher": scores}, weights=weights)


def _vectors(records: Sequence[Record], teacher: Model) -> np.ndarray:
    """Of length 1, with the teacher's own prompts."""
    task = Embed(projection=dict(heads_in(teacher.params)).get("projection", 0))
    parts = (task.featurize(some, teacher._featurizer(DataConfig())) for some in _chunks(records))
    return np.concatenate([teacher._runner.sweep(teacher._placed_params, task, x).readout["vectors"] for x in parts])


def _chunks(records: Sequence[Record]) -> list[Sequence[Record]]:
    return [records[first : first + _RECORDS_AT_ONCE] for first in range(0, len(records), _RECORDS_AT_ONCE)]


_LABELLERS: dict[str, Any] = {"tag": _with_word_logits, "embed": _with_scores_or_vectors}
