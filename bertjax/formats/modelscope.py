"""The heads and settings that ModelScope's FAQ model adds to a Hugging Face folder."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np

from bertjax.architectures.remap import TRANSPOSE, Rule, Weights
from bertjax.base import settings
from bertjax.base.errors import BertjaxError, about, some
from bertjax.base.files import read_optional_json
from bertjax.base.settings import Count
from bertjax.core.checkpoint import Checkpoint

T = TypeVar("T")
CONFIGURATION = "configuration.json"
_LAYERS = {
    "attention_pooling": {
        "hidden": "pooling.pooling.input_proj.0",
        "score": "pooling.pooling.input_proj.2",
        "output": "pooling.pooling.output_proj",
    },
    "relation": {
        "hidden": "metrics_layer.relation_net.prediction.0",
        "output": "metrics_layer.relation_net.prediction.2",
    },
    "mgimn": {
        "fuse": "fuse_proj",
        "compare": "instance_compare_layer.0",
        "hidden": "prediction.0",
        "output": "prediction.2",
    },
}
_FUSE = "heads/mgimn/fuse/kernel"


@dataclass(frozen=True)
class RequestConfig:
    """How a request is read. The names are those of ModelScope's preprocessor."""

    query_set: str = "query_set"
    """The request's key for the questions."""
    support_set: str = "support_set"
    """The request's key for the examples."""
    query_label: str = "query_label"
    """The request's key for the questions' labels."""
    text_in_support_set: str = "text"
    """An example's key for its text."""
    label_in_support_set: str = "label"
    """An example's key for its label."""
    pad_support: bool = False
    """Repeat each label's first example until all labels have as many."""


@dataclass(frozen=True)
class _Model:
    network: Literal["protonet", "mgimnnet"] = "protonet"
    metric: Literal["cosine", "relation"] = "cosine"
    pooling: Literal["avg", "attn"] = "avg"
    instance_level_interaction: bool = True
    episode_level_interaction: bool = True


@dataclass(frozen=True)
class _Length:
    sequence_length: Count | None = None
    max_seq_length: Count = 50


@dataclass(frozen=True)
class FaqModel:
    """The settings in an FAQ model's `configuration.json`."""

    model: _Model
    request: RequestConfig
    length: _Length

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Read the folder's settings, or return None if it holds no FAQ model."""
        values = read_optional_json(folder / CONFIGURATION)
        if values.get("task") != "faq-question-answering":
            return None
        with about(folder / CONFIGURATION):
            request = _section(RequestConfig, values, "preprocessor")
            length = _section(_Length, values, "preprocessor")
            return cls(_section(_Model, values, "model"), request, length)

    @property
    def network(self) -> str:
        return "mgimn" if self.model.network == "mgimnnet" else self.model.metric

    def table(self, outer: str) -> list[Rule]:
        """Return the rules for the heads, in which `fold` later multiplies each `gain` into its kernel.

        `outer` is `network.`, or nothing in older files.
        """
        heads = {self.network}
        if self.model.pooling == "attn":
            heads.add("attention_pooling")
        leaves = {"kernel": "weight_v", "gain": "weight_g", "bias": "bias"}
        rules = []
        for head in sorted(heads & _LAYERS.keys()):
            for ours, theirs in _LAYERS[head].items():
                for leaf, ending in leaves.items():
                    if (ours, leaf) != ("score", "bias"):
                        name = f"{outer}{theirs}.model.{ending}"
                        rules.append(Rule(f"heads/{head}/{ours}/{leaf}", (name,), TRANSPOSE))
        return rules

    def fold(self, weights: Weights, outer: str) -> None:
        """Undo weight normalization, which only changes how a layer trains."""
        rules = self.table(outer)
        tensors = weights.tensors
        missing = [rule.theirs[0] for rule in rules if rule.ours not in tensors]
        if missing:
            raise BertjaxError(f"the heads that {CONFIGURATION} asks for lack the tensors {some(missing)}")
        for rule in rules:
            if rule.ours.endswith("/gain"):
                kernel = rule.ours.replace("/gain", "/kernel")
                gain = tensors.pop(rule.ours)
                if gain.shape != (1, tensors[kernel].shape[1]):
                    raise BertjaxError(f"{rule.theirs[0]} has the shape {gain.T.shape}, which does not fit its layer")
                tensors[kernel] = tensors[kernel] * gain / np.linalg.norm(tensors[kernel], axis=0)
                weights.annotate(rule.ours, "the norm of each output's weights", kernel)
        instance = self.model.instance_level_interaction
        episode = self.model.episode_level_interaction
        if self.network == "mgimn" and not (instance and episode):
            hidden = tensors[_FUSE].shape[1]
            is_used = np.repeat([True, instance, episode], [4 * hidden, 3 * hidden, 3 * hidden])
            if is_used.sum() != len(tensors[_FUSE]):
                raise BertjaxError(f"fuse_proj does not fit the levels of interaction in {CONFIGURATION}")
            whole = np.zeros((len(is_used), hidden), np.float32)
            whole[is_used] = tensors[_FUSE]
            tensors[_FUSE] = whole
            weights.annotate(_FUSE, "with zeros for the levels of interaction that are off")

    def describe(self, checkpoint: Checkpoint) -> Checkpoint:
        """Give the checkpoint its FAQ task and its length limit."""
        network = {"network": self.network, "attention_pooling": self.model.pooling == "attn"}
        task = {"name": "faq", **network, "drops_sep": True, **vars(self.request)}
        limit = self.length.sequence_length or self.length.max_seq_length
        return dataclasses.replace(checkpoint, format="modelscope", task=task, max_length=limit)


def _section(config_class: type[T], values: Mapping[str, Any], name: str) -> T:
    """Build the dataclass from that section, which also has keys for ModelScope's registry and trainer."""
    section = values.get(name, {})
    if not isinstance(section, dict):
        raise BertjaxError(f"{name} must be an object")
    return settings.build(config_class, {key: value for key, value in section.items() if hasattr(config_class, key)})
