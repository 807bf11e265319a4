"""The model as a task's objective runs it."""

from dataclasses import dataclass
from typing import Any

import jax

from bertjax.core.batch import Array, Batch
from bertjax.core.model_config import ModelConfig
from bertjax.core.schema import Params
from bertjax.nn.bert import Bert
from bertjax.nn.compute import Compute
from bertjax.nn.outputs import Outputs


@dataclass(frozen=True)
class Network:
    """The encoder under a task's heads, with the run's dtype and attention kernel. `Task.objective` receives one.

    Examples:
        >>> def objective(self, model, params, batch, key):
        ...     outputs = model.apply(params, batch, dropout_key=key)
        ...     return {"score": (outputs.logits[..., 0] - batch.targets["score"]) ** 2}
    """

    bert: Bert
    has_dropout: bool = True

    @property
    def config(self) -> ModelConfig:
        """The architecture, with the run's dropout rates."""
        return self.bert.config

    @property
    def compute(self) -> Compute:
        """The dtype and the kernel, for any module of `bertjax.nn` that the objective runs itself."""
        return self.bert.compute

    def apply(self, params: Params, batch: Batch, *, dropout_key: Array = None) -> Outputs:
        """Run one forward pass. A key turns dropout on, except in evaluation."""
        outputs: Any
        if dropout_key is None or not self.has_dropout:
            outputs = self.bert.apply({"params": params}, batch)
        else:
            seed = jax.random.key_data(dropout_key)[-1]  # The step has already hashed it.
            outputs = self.bert.apply({"params": params}, batch, seed, rngs={"dropout": dropout_key})
        return outputs
