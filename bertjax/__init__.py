"""BERT in JAX and Flax, built for TPU speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertjax.core.errors import BertjaxError

if TYPE_CHECKING:
    from bertjax.api.conversion import convert, inspect
    from bertjax.api.model import Model, load
    from bertjax.api.training import train
    from bertjax.core.batch import Batch, Outputs
    from bertjax.core.model_config import ModelConfig

__all__ = ["Batch", "BertjaxError", "Model", "ModelConfig", "Outputs", "convert", "inspect", "load", "train"]

# Imported on first use, so that `import bertjax` and `bertjax --help` do not wait for JAX.
_HOMES = {
    "Batch": "core.batch",
    "Model": "api.model",
    "ModelConfig": "core.model_config",
    "Outputs": "core.batch",
    "convert": "api.conversion",
    "inspect": "api.conversion",
    "load": "api.model",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return getattr(import_module(f"bertjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
