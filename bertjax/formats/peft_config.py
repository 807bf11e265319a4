"""PEFT's `adapter_config.json`."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from bertjax.base import settings
from bertjax.base.errors import BertjaxError, about
from bertjax.base.settings import Count, Positive, Rate
from bertjax.core.adapter import Adapter, Factors
from bertjax.formats import labels
from bertjax.formats.config_files import ConfigFile

T = TypeVar("T")
CONFIG = "adapter_config.json"
MERGE_ADAPTER = "merge it into its base model with PEFT's merge_and_unload(), and save that in a new folder"
_HEADS = {"SEQ_CLS": "classifier", "TOKEN_CLS": "tagger", "QUESTION_ANS": "span"}
_BARE = "FEATURE_EXTRACTION"
_REFUSED = (
    *("use_dora", "lora_bias", "trainable_token_indices", "layer_replication", "target_parameters", "use_qalora"),
    *("alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config", "megatron_config"),
)
_LEAVING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# What these choose shows in which tensors were saved, or matters only to training.
_HARMLESS = (
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "inference_mode", "peft_version", "megatron_core", "qalora_group_size", "runtime_config"),
    *("ensure_weight_tying", "eva_config", "corda_config", "loftq_config", "astra_config", "velora_config"),
)


@dataclass(frozen=True)
class AdapterConfig:
    """The keys that decide what an adapter computes, under PEFT's names."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    r: Count = 8
    lora_alpha: Positive = 8
    lora_dropout: Rate = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, Count] = field(default_factory=dict)
    alpha_pattern: dict[str, Positive] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the folder's config, and refuse any adapter that is not plain LoRA."""
        values = ConfigFile(folder / CONFIG)
        with about(folder / CONFIG):
            for key in _REFUSED:
                if values.get(key):
                    _refuse(key, values[key])
            if values.get("peft_type") != "LORA":
                _refuse("peft_type", values.get("peft_type"))
            if values.get("init_lora_weights") not in (None, *_LEAVING_THE_BASE):
                _refuse("init_lora_weights", values["init_lora_weights"])
            given = {spec.name: values.get(spec.name) for spec in dataclasses.fields(cls)}
            config = settings.build(cls, {key: value for key, value in given.items() if value is not None})
            if config.task_type not in (None, _BARE, *_HEADS):
                raise BertjaxError(f"task_type is {config.task_type!r}, which is no task of an encoder")
        values.report_unread(_HARMLESS)
        return config

    def head(self, of_base: str | None) -> str | None:
        """Return the task head of the class that was adapted. `of_base` is the base model's."""
        if self.task_type in _HEADS:
            return _HEADS[self.task_type]
        return labels.head_of_class(self.auto_mapping) if self.auto_mapping else of_base

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """Return the rank of this module's factors, and what their product is multiplied by."""
        rank = _first_match(self.rank_pattern, module, self.r)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def describe(
    adapter: Adapter, factors: Mapping[str, Factors], saved: list[str], class_name: str, is_bare: bool
) -> dict[str, Any]:
    """Return the config's values. `factors` are by Transformers' names, and `saved` lists the modules stored whole."""
    ranks = {module: pair.a.shape[1] for module, pair in factors.items()}
    alphas = {module: round(pair.scale * ranks[module], 9) for module, pair in factors.items()}
    rank = _most_common(ranks.values())
    alpha = _most_common(alphas.values())
    by_head = {head: task for task, head in _HEADS.items()}
    task = _BARE if is_bare else by_head.get(labels.head_of_class(class_name) or "")
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "task_type": task,
        "auto_mapping": None if task else {"base_model_class": class_name, "parent_library": "transformers"},
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": adapter.dropout,
        "rank_pattern": {re.escape(module): value for module, value in ranks.items() if value != rank},
        "alpha_pattern": {re.escape(module): value for module, value in alphas.items() if value != alpha},
        "target_modules": list(factors),
        "modules_to_save": saved or None,
        "inference_mode": True,
    }


def _refuse(key: str, value: object) -> NoReturn:
    raise BertjaxError(f"{key} is {value!r:.60}, and only plain LoRA is supported; {MERGE_ADAPTER}")


def _most_common(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def _first_match(patterns: Mapping[str, T], module: str, default: T) -> T:
    try:
        return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)
    except re.error as error:
        raise BertjaxError(f"rank_pattern or alpha_pattern has a key that is no regular expression: {error}") from None
