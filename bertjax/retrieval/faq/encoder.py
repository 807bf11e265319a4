"""A model, as the encoder of questions."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from bertjax.base.storage import PathName
from bertjax.core import prompts
from bertjax.core.schema import Params, heads_in
from bertjax.core.task import Record
from bertjax.data.sequences import Sequences
from bertjax.inference import predictor
from bertjax.inference.model import Model, _data_config
from bertjax.retrieval.encoder import as_model
from bertjax.retrieval.faq.task import Faq
from bertjax.retrieval.vectors import finite
from bertjax.tasks.base import Task


class FaqEncoder:
    def __init__(self, model: Model | PathName, max_length: int | None = None, prompt: str | None = None) -> None:
        self.model = as_model(model)
        featurizer = self.model._featurizer(_data_config(max_length))
        # Questions are compared with questions, so all get one prompt: the model's default, or this very text.
        self.prompt = prompts.text_of(featurizer.pooling) if prompt is None else prompt
        only = dataclasses.replace(featurizer.pooling, prompts=(("faq", self.prompt),), prompt="faq")
        self.featurizer = dataclasses.replace(featurizer, pooling=only)
        if isinstance(self.model.task, Faq):
            self.task = self.model.task
            self.model._task_with_heads()
        else:
            self.task = Faq(projection=dict(heads_in(self.model.params)).get("projection", 0))

    @property
    def heads(self) -> Params:
        return {head.name: self.model.params["heads"][head.name] for head in self.task.heads}

    def tokenize(self, texts: Sequence[str]) -> Sequences:
        # Alone, a text is quicker in a row of its own length than in one that is long enough for packing.
        featurizer = dataclasses.replace(self.featurizer, pack=len(texts) > 1)
        sequences = self.task.featurize([Record(text, None, "") for text in texts], featurizer)
        predictor.report_truncation(sequences.truncated, "texts", featurizer)
        return sequences

    def vectors(self, sequences: Sequences) -> np.ndarray:
        return self._read(self.task, sequences)

    def token_vectors(self, sequences: Sequences) -> np.ndarray:
        """Those of every sequence, end to end."""
        return self._read(predictor.Output("last_hidden_state", ()), dataclasses.replace(sequences, reads_tokens=True))

    def _read(self, reader: Task, sequences: Sequences) -> np.ndarray:
        # ModelScope averages vectors as they are. Each method that wants unit vectors makes its own.
        pooling = dataclasses.replace(self.model.pooling, normalize=False)
        runner = dataclasses.replace(self.model._runner, pooling=pooling)
        (vectors,) = runner.sweep(self.model._placed_params, reader, sequences).readout.values()
        return finite(vectors)
