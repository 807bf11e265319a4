"""BERT in JAX and Flax, built for TPU speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertjax.base.errors import BertjaxError

if TYPE_CHECKING:
    from bertjax.core.batch import Batch, Outputs
    from bertjax.core.model_config import ModelConfig
    from bertjax.core.registry import register_task
    from bertjax.core.schema import Head
    from bertjax.faq.index import FaqIndex
    from bertjax.faq.pipeline import FaqPipeline, FaqPreprocessor
    from bertjax.formats.conversion import convert, inspect
    from bertjax.inference.model import Model, load
    from bertjax.parallel.devices import devices
    from bertjax.run.preview import batch_at
    from bertjax.run.training import train
    from bertjax.tasks.base import Task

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
    "FaqIndex": "faq.index",
    "FaqPipeline": "faq.pipeline",
    "FaqPreprocessor": "faq.pipeline",
    "Head": "core.schema",
    "Model": "inference.model",
    "ModelConfig": "core.model_config",
    "Outputs": "core.batch",
    "Task": "tasks.base",
    "batch_at": "run.preview",
    "convert": "formats.conversion",
    "devices": "parallel.devices",
    "inspect": "formats.conversion",
    "load": "inference.model",
    "register_task": "core.registry",
    "train": "run.training",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("bertjax.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return getattr(import_module(f"bertjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
