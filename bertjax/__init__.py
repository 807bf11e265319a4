"""BERT in JAX and Flax, built for TPU speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertjax.core.errors import BertjaxError

if TYPE_CHECKING:
    from bertjax.api.conversion import convert, inspect
    from bertjax.api.faq_index import FaqIndex
    from bertjax.api.faq_pipeline import FaqPipeline
    from bertjax.api.faq_preprocessor import FaqPreprocessor
    from bertjax.api.model import Model, load
    from bertjax.api.preview import batch_at
    from bertjax.api.training import train
    from bertjax.core.batch import Batch, Outputs
    from bertjax.core.model_config import ModelConfig
    from bertjax.core.schema import Head
    from bertjax.parallel.devices import devices
    from bertjax.tasks.base import Task
    from bertjax.tasks.registry import register_task

__all__ = [
    "Batch",
    "BertjaxError",
    "FaqIndex",
    "FaqPipeline",
    "FaqPreprocessor",
    "Head",
    "Model",
    "ModelConfig",
    "Outputs",
    "Task",
    "batch_at",
    "convert",
    "devices",
    "inspect",
    "load",
    "register_task",
    "train",
]

# Imported on first use, so that `import bertjax` and `bertjax --help` do not wait for JAX.
_HOMES = {
    "Batch": "core.batch",
    "FaqIndex": "api.faq_index",
    "FaqPipeline": "api.faq_pipeline",
    "FaqPreprocessor": "api.faq_preprocessor",
    "Head": "core.schema",
    "Model": "api.model",
    "ModelConfig": "core.model_config",
    "Outputs": "core.batch",
    "Task": "tasks.base",
    "batch_at": "api.preview",
    "convert": "api.conversion",
    "devices": "parallel.devices",
    "inspect": "api.conversion",
    "load": "api.model",
    "register_task": "tasks.registry",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("bertjax.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return getattr(import_module(f"bertjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
