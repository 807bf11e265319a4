"""What training evaluates with, until it makes its own `Predictor`."""

from typing import Any, NamedTuple

from bertjax.core.task import Featurizer
from bertjax.inference.predictor import Predictor


class Runner(NamedTuple):
    config: Any
    settings: Any
    mesh: Any
    pooling: Any

    def predictor(self, params: Any, task: Any) -> Predictor:
        featurizer = Featurizer(None, self.config, 0, pooling=self.pooling)  # type: ignore[arg-type]
        return Predictor.place(task, featurizer, params, self.settings, self.mesh)

    def sweep(self, params: Any, task: Any, dataset: Any) -> Any:
        return self.predictor(params, task).run(dataset)
