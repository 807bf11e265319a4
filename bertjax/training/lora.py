"""LoRA in a run: which dense layers get factors, and where those stand in the training state.

They stand beside their kernel, as `lora_a` and `lora_b`, so sharding, decay by layer and freezing need nothing new.
"""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from bertjax.architectures.registry import ARCHITECTURES, family_for
from bertjax.architectures.remap import fused_names
from bertjax.base.errors import BertjaxError, suggest
from bertjax.base.notices import notice
from bertjax.core.adapter import Adapter, Factors, encoder_checksum, layers_checksum, merged, summed
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.model_config import ModelConfig
from bertjax.core.run_config import LoraConfig, RunConfig
from bertjax.core.schema import Params, flatten, schema, unflatten
from bertjax.formats import adapter_base
from bertjax.nn.lora import LowRank

_FACTORS = ("/lora_a", "/lora_b")


@dataclass(frozen=True)
class Lora:
    settings: LoraConfig
    config: ModelConfig
    groups: tuple[tuple[str, ...], ...]
    """A layer's targets. Those that the family stores as one matrix share the `lora_a` of the first, as in PEFT."""

    @classmethod
    def for_run(cls, run: RunConfig, start: Checkpoint) -> Self | None:
        if not run.lora.rank:
            unused = sorted(f"lora.{key}" for key in run.given_in("lora") if key != "rank")
            if unused:
                notice(f"lora.rank is 0, so every weight is trained, without {', '.join(unused)}")
            return None
        if run.train.freeze_encoder or run.train.freeze_layers >= start.config.distinct_layers:
            raise BertjaxError("lora.rank is set, and the model has no layer to adapt that is not frozen")
        width = start.config.hidden_size
        if run.lora.rank > width:
            raise BertjaxError(f"lora.rank is {run.lora.rank}, and can be at most the model's width, {width}")
        if run.train.optimizer == "lamb":
            raise BertjaxError("LAMB's steps are as small as the weights, and LoRA's start at 0; use another optimizer")
        return cls(run.lora, start.config, _groups(run.lora.targets, start))

    def fresh(self, seed: int) -> dict[str, np.ndarray]:
        """Start the factors as PEFT does: `a` is uniform and `b` is zero, so the model is at first unchanged."""
        specs = schema(self.config)
        rank = self.settings.rank
        tensors = {}
        for name, owner, _ in self._adapted():
            inputs, outputs = specs[f"{name}/kernel"].shape
            rng = np.random.default_rng([seed, zlib.crc32(owner.encode())])
            tensors[f"{owner}/lora_a"] = (rng.uniform(-1, 1, (inputs, rank)) * inputs**-0.5).astype(np.float32)
            tensors[f"{name}/lora_b"] = np.zeros((rank, outputs), np.float32)
        return tensors

    def trainable(self, mask: Params) -> Params:
        """Narrow `mask` to the factors and the heads."""
        encoder = {name: keep and name.endswith(_FACTORS) for name, keep in flatten(mask["encoder"]).items()}
        return mask | {"encoder": unflatten(encoder)}

    def with_paths(self, params: Params) -> Params:
        """Return the parameters as the step runs them, with a low-rank path beside each adapted kernel."""
        plain, factors = self._split(params)
        rate = self.settings.dropout
        paths = {f"{name}/lora": LowRank(*factors[name], rate, stream) for name, _, stream in self._adapted()}
        return unflatten(flatten(plain) | paths)

    @jax.default_matmul_precision("highest")
    def merged(self, params: Params) -> Params:
        return merged(*self._split(params))

    def adapter(self, trained: Params, kept: Params, run: RunConfig, start: Checkpoint) -> Adapter:
        """Return what leads from the base to the `kept` weights. A run that began from an adapter keeps its base."""
        share = 1 - run.train.keep_start
        _, factors = self._split(jax.device_get(trained))
        factors = {name: pair._replace(scale=share * pair.scale) for name, pair in factors.items()}
        earlier = start.adapter if start.adapter and start.adapter.is_in(start.params) else None
        if earlier is None:
            name, location = adapter_base.names_of(str(run.model))
            checksum = layers_checksum(start.params)
            earlier = Adapter({}, name, 0, base_checksum=checksum, model_type=start.model_type, location=location)
        changed = {f"architecture.{key}" for key in run.given_in("architecture") if key != "pretraining_heads"}
        if run.train.keep_layers:
            changed.add("train.keep_layers")
        return dataclasses.replace(
            earlier.with_overrides(changed),
            factors=summed(earlier.factors, factors),
            checksum=encoder_checksum(kept),
            dropout=self.settings.dropout,
        )

    def _adapted(self) -> Iterator[tuple[str, str, int]]:
        """Yield each adapted dense layer, the one that holds its `lora_a`, and its group's number."""
        for index in range(self.config.distinct_layers):
            for number, group in enumerate(self.groups):
                names = [f"encoder/layer_{index}/{target}" for target in group]
                yield from ((name, names[0], number) for name in names)

    def _split(self, params: Params) -> tuple[Params, Mapping[str, Factors]]:
        """Separate the plain parameters from the factors."""
        tensors = flatten(params)
        scale = self.settings.scale
        factors = {
            name: Factors(tensors[f"{owner}/lora_a"], tensors[f"{name}/lora_b"], scale)
            for name, owner, _ in self._adapted()
        }
        return unflatten({name: x for name, x in tensors.items() if not name.endswith(_FACTORS)}), factors


def _groups(targets: tuple[str, ...], start: Checkpoint) -> tuple[tuple[str, ...], ...]:
    """A target is a part of our name for a dense layer, or the end of the family's name, as PEFT takes it."""
    family = family_for(start) if start.config.family in (None, *ARCHITECTURES) else ARCHITECTURES["bert"]
    layer = flatten(unflatten(schema(start.config))["encoder"]["layer_0"])
    dense = [name.removesuffix("/kernel") for name in layer if name.endswith("/kernel")]
    spellings = {name: {"all", "all-linear", name, *name.split("/")} for name in dense}
    for naming in family, family.as_loaded():
        for ours, theirs in naming.layer_names.items():
            for name in spellings.keys() & fused_names(ours):
                spellings[name] |= {theirs.split(".", depth)[-1] for depth in range(theirs.count(".") + 1)}
    wanted = {word.strip() for target in targets for word in target.split(",")} or {""}
    unknown = sorted(wanted - set().union(*spellings.values()))
    if unknown:
        raise BertjaxError(f"lora.targets has {unknown[0]!r}, which is no dense layer; {suggest(unknown[0], dense)}")
    fused = {name: fused_names(ours) for ours in family.layer_names for name in fused_names(ours)}
    chosen = [name for name in dense if spellings[name] & wanted]
    groups = [tuple(member for member in fused.get(name, [name]) if member in chosen) for name in chosen]
    return tuple(dict.fromkeys(groups))
