"""BERT in JAX and Flax, built for TPU speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bertjax.architectures.base import Architecture as Architecture
    from bertjax.architectures.registry import register_architecture as register_architecture
    from bertjax.base.errors import BertjaxError as BertjaxError
    from bertjax.core.batch import Batch as Batch
    from bertjax.core.model_config import ModelConfig as ModelConfig
    from bertjax.core.registry import register_task as register_task
    from bertjax.core.schema import FlaxHead as FlaxHead
    from bertjax.core.schema import Head as Head
    from bertjax.formats.conversion import convert as convert
    from bertjax.formats.conversion import inspect as inspect
    from bertjax.inference.loading import load as load
    from bertjax.inference.model import Model as Model
    from bertjax.nn.outputs import Outputs as Outputs
    from bertjax.parallel.devices import devices as devices
    from bertjax.retrieval.faq.index import FaqIndex as FaqIndex
    from bertjax.retrieval.faq.pipeline import FaqPipeline as FaqPipeline
    from bertjax.retrieval.faq.pipeline import FaqPreprocessor as FaqPreprocessor
    from bertjax.retrieval.index import SearchIndex as SearchIndex
    from bertjax.retrieval.quantize import quantize as quantize
    from bertjax.retrieval.shards import read_shards as read_shards
    from bertjax.tasks.base import Task as Task
    from bertjax.training.callbacks import Event as Event
    from bertjax.training.preview import batch_at as batch_at
    from bertjax.training.step import make_step as make_step
    from bertjax.training.train import train as train

# Imported on first use, so that `import bertjax` and `bertjax --help` do not wait for JAX.
_HOMES = {
    "Architecture": "architectures.base",
    "Batch": "core.batch",
    "BertjaxError": "base.errors",
    "Event": "training.callbacks",
    "FaqIndex": "retrieval.faq.index",
    "FaqPipeline": "retrieval.faq.pipeline",
    "FaqPreprocessor": "retrieval.faq.pipeline",
    "FlaxHead": "core.schema",
    "Head": "core.schema",
    "Model": "inference.model",
    "ModelConfig": "core.model_config",
    "Outputs": "nn.outputs",
    "SearchIndex": "retrieval.index",
    "Task": "tasks.base",
    "batch_at": "training.preview",
    "convert": "formats.conversion",
    "devices": "parallel.devices",
    "inspect": "formats.conversion",
    "load": "inference.loading",
    "make_step": "training.step",
    "quantize": "retrieval.quantize",
    "read_shards": "retrieval.shards",
    "register_architecture": "architectures.registry",
    "register_task": "core.registry",
    "train": "training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("bertjax.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return getattr(import_module(f"bertjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
