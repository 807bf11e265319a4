"""Every key of a run's TOML file. docs/config.md is generated from these fields."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal

from bertjax.base import settings
from bertjax.base.errors import BertjaxError
from bertjax.base.files import read_text
from bertjax.base.notices import notice
from bertjax.base.settings import Count, Limit, Natural, NonNegative, Parser, Positive, Rate, Share, Uint32
from bertjax.core import registry
from bertjax.core.data_config import DataConfig
from bertjax.core.model_config import ModelConfig

Dtype = Literal["auto", "float32", "bfloat16"]
InitScheme = Literal["plain", "depth_scaled"]
_FOR_TRAINING = (
    "train.",
    "lora.",
    "distill.",
    "cluster.",
    "corpus.",
    "data.train",
    "data.eval_share",
    "output",
    "overwrite",
    "model",
)


GIVEN_MODEL = "the given model"
"""What a config says where the caller gave a `bertjax.Model`. The model itself travels beside the config."""


def _is_model(value: Any) -> bool:
    return hasattr(value, "params") and hasattr(value, "tokenizer")


def _model(value: Any) -> str:
    return GIVEN_MODEL if _is_model(value) else os.fspath(value)


ModelSource = Annotated[str, Parser("a model's name, a path or a bertjax.Model", _model)]


def _weights(value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str) and value == "balanced":
        return value
    if not all(isinstance(one, Real) and 0 < float(one) < math.inf for one in value):
        raise TypeError
    return tuple(map(float, value))


@dataclass(frozen=True)
class TrainConfig:
    epochs: Positive | None = None
    """Passes over the data, which may be a fraction. As an override it replaces the file's `train.steps`, and the
    reverse. Unset: 3."""
    steps: Count | None = None
    """Updates, in place of epochs."""
    batch_size: Count = 32
    """Over all devices and microbatches: examples a step, or full rows in pretraining."""
    accumulation: Count = 1
    """Microbatches that each step's batch is split into, to save memory."""
    batch_by_source: bool = False
    """Each batch is of one entry of `data.train`, so that in-batch negatives are alike. An epoch still has every
    example once."""
    class_weights: Annotated[str | tuple[float, ...], Parser('"balanced" or a list of numbers above 0', _weights)] = ()
    """`balanced`, or a number for each label: [weights in the loss](tasks.md#rare-classes)."""
    label_smoothing: Rate = 0.0
    """The share of each target that is spread over all classes."""
    optimizer: Literal["adamw", "lamb", "adafactor", "muon", "stable_adamw"] = "adamw"
    """[`stable_adamw`](pretraining.md#optimizer-and-schedule) clips its own updates. `adafactor` keeps no momentum, and
    only a row and a column for a matrix. `muon` is for the layers' matrices, scaled to take AdamW's learning rate, with
    AdamW for the rest."""
    moments: Literal["float32", "bfloat16"] = "float32"
    """The dtype of the optimizer's state, which [`bfloat16`](pretraining.md#optimizer-and-schedule) halves."""
    learning_rate: NonNegative = 5e-5
    """The peak learning rate."""
    layer_decay: Annotated[float, Limit("above 0 and at most 1", lambda value: 0 < value <= 1)] = 1.0
    """Each layer down from the heads multiplies the rate by this; the embeddings come last."""
    warmup: Share = 0.1
    """The share of the steps over which the rate rises."""
    decay: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """How the rate falls to zero. `wsd` is constant and then linear."""
    decay_share: Share = 0.1
    """The share of the steps over which `wsd` falls."""
    weight_decay: NonNegative = 0.01
    """On kernels and embeddings, never on norms or biases."""
    beta1: Rate = 0.9
    """The decay of Adam's first moment."""
    beta2: Rate = 0.999
    """The decay of Adam's second moment."""
    epsilon: Positive = 1e-8
    """Added to the root of Adam's second moment."""
    clip_norm: NonNegative = 1.0
    """The gradient's largest global norm; 0 turns clipping off."""
    dropout: Rate | None = None
    """Overrides every dropout rate for this run. The saved model keeps its own. Unset: the model's."""
    freeze_encoder: bool = False
    """Train only the heads, the pooler among them."""
    freeze_layers: Natural = 0
    """Freeze this many layers from the bottom, and the embeddings under them."""
    keep_layers: tuple[Natural, ...] = ()
    """Start from these of the model's layers, counted from 0, such as `[0, 2, 4]`. Unset: all."""
    keep_start: Rate = 0.0
    """The share of the starting weights in the encoder that is evaluated and saved. It helps [tuning on few
    examples](faq.md#tuning)."""
    init: InitScheme = "plain"
    """`depth_scaled` divides fresh sublayer output kernels by sqrt(2 x layers), as Megatron does."""
    seed: Uint32 = 0
    """Sets fresh weights, data order, masks and dropout."""
    parallel: Literal["shard_map", "pmap"] = "shard_map"
    """[The same gradient function](architecture.md#pmap-and-shard_map) runs under either."""
    sharding: Literal["auto", "replicated", "optimizer", "fsdp"] = "auto"
    """`fsdp` splits parameters and the optimizer's state over devices, `optimizer` only that state, `replicated`
    nothing. `auto` is `fsdp`, or `replicated` under `pmap`."""
    shards: Count | None = None
    """Devices that share one copy of the state. It must divide the number of devices. Unset: up to 8."""
    overlap: Literal["default", "all_gather", "all_reduce", "unfused"] = "default"
    """The TPU compiler's [flags for overlapping collectives](performance.md#overlapping-collectives) with compute.
    `bench --tune` tries each."""
    log_every: Count = 10
    """Steps between lines of `metrics.jsonl`."""
    eval_every: Natural = 0
    """Steps between evaluations. There is always one at the end, and with `best_by` or `patience` 0 means each
    epoch."""
    best_by: str | None = None
    """Keep the model that scores best on this metric of `data.eval`, and not the last. Losses and errors are better
    when lower. `results.json` has that step's `eval`, and `train.best_step`. Unset: `loss` with `patience`, else
    none."""
    patience: Count | None = None
    """Stop after this many evaluations in a row without a new best."""
    checkpoint_every: Count = 500
    """Steps between checkpoints. There is always one at the end."""
    keep_checkpoints: Count = 2
    """How many of the newest are kept, besides the best."""

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise BertjaxError("train.epochs and train.steps are both set; keep one")
        if self.decay == "wsd" and round(self.warmup + self.decay_share, 9) > 1:
            raise BertjaxError("train.warmup and train.decay_share are shares of the steps, and add up to more than 1")
        if self.parallel == "pmap" and self.sharding in ("optimizer", "fsdp"):
            raise BertjaxError(f"train.sharding={self.sharding} needs train.parallel=shard_map")
        if self.parallel == "pmap" and self.overlap != "default":
            raise BertjaxError(f"train.overlap={self.overlap} needs train.parallel=shard_map")

    @property
    def best_metric(self) -> str | None:
        """What picks the model to keep; None keeps the last."""
        return self.best_by or ("loss" if self.patience else None)


@dataclass(frozen=True)
class LoraConfig:
    rank: Natural = 0
    """Above 0, train a [LoRA](lora.md) adapter of this rank and the heads, and freeze the rest."""
    alpha: Positive | None = None
    """The adapter's output is scaled by this over the rank. Unset: twice the rank."""
    targets: tuple[str, ...] = ("all",)
    """The [dense layers](lora.md#training) to adapt, such as `query,value`."""
    dropout: Rate = 0.0
    """On the adapter's input."""

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class DistillConfig:
    teacher: ModelSource | None = None
    """A fine-tuned model that the run [learns from](distillation.md)."""
    temperature: Positive = 2.0
    """Softens both models' probabilities."""
    weight: Share = 0.9
    """The teacher's share of the loss; the labels have the rest."""
    copies: Natural = 0
    """Perturbed copies of each example, which the teacher alone labels."""
    match: Literal["scores", "vectors"] = "scores"
    """What an embedder learns from another: the `scores` between a batch's texts, or the `vectors` themselves."""


@dataclass(frozen=True)
class ClusterConfig:
    coordinator: str | None = None
    """Process 0's `HOST:PORT`. Unset: detected."""
    processes: Count | None = None
    """How many processes there are. 1 turns detection off. Unset: detected."""
    process_id: Natural | None = None
    """This process's number, from 0. Unset: detected."""
    timeout: Count = 100
    """Seconds of silence after which a host counts as dead, and the others exit."""
    join_timeout: Count = 600
    """Seconds that hosts wait for a slower one to start, read its data or reach a checkpoint."""

    def check(self) -> None:
        """Not on creation, since a file that all hosts share leaves `process_id` to the command line."""
        if self.processes == 1 or self.coordinator is self.processes is self.process_id is None:
            return
        if self.coordinator is None or self.processes is None or self.process_id is None:
            raise BertjaxError("cluster.coordinator, cluster.processes and cluster.process_id must be set together")
        if not re.fullmatch(r"[^/\s]+:\d{1,5}", self.coordinator):
            raise BertjaxError(f"cluster.coordinator must be process 0's HOST:PORT, not {self.coordinator!r}")
        if self.process_id >= self.processes:
            raise BertjaxError(f"cluster.process_id counts from 0, so it must be below {self.processes}")


@dataclass(frozen=True)
class TokenizerConfig:
    source: str | None = None
    """A `vocab.txt`, a `tokenizer.json`, a folder or a Hub name. Fresh weights without one get a vocabulary trained on
    `data.train`. Unset: the model's."""
    lowercase: bool | None = None
    """A newly trained WordPiece vocabulary is lower-case unless this is `false`, and a BPE is cased unless it is
    `true`. Unset: the model's."""
    strip_accents: bool | None = None
    """Without a setting, accents go when WordPiece lower-cases the text. Unset: the model's."""
    kind: Literal["wordpiece", "bpe"] | None = None
    """Of a newly trained vocabulary; `bpe` is byte-level. Unset: `bpe` for the ModernBERT presets, else `wordpiece`."""
    add_tokens: tuple[str, ...] = ()
    """[New tokens](training.md#new-words), or a file with one a line."""


@dataclass(frozen=True)
class ComputeConfig:
    dtype: Dtype = "auto"
    """`bfloat16` on a TPU and on GPUs from Ampere on, else `float32`. `float32` asks every device for full-precision
    matmuls."""
    attention: Literal["auto", "xla", "pallas", "blocks", "splash"] = "auto"
    """A [fused kernel](attention.md) where one fits. `xla` never uses one. `pallas` insists on a TPU kernel, ours
    first, `blocks` on ours for long rows, and `splash` on JAX's; off a TPU they are interpreted."""
    attention_block: Literal[128, 256, 512, 1024] | None = None
    """The largest [block](attention.md#blocks) of the TPU kernels for long rows. Unset: by the
    length."""
    tokens_per_call: Count | None = None
    """The tokens that each device gets at once in [evaluation and prediction](packing.md#how-inference-runs), or one
    row if that is longer. Unset: 8,192; on a CPU 1,024."""
    remat: bool = False
    """Store only each layer's input, and compute the layer again in the backward pass."""
    scan: bool = False
    """Compile one layer, in a loop. It implies `remat`, because stacking activations costs more than computing them
    again."""
    device: Literal["auto", "tpu", "gpu", "cpu"] = "auto"
    """`tpu`, `gpu` or `cpu` makes it an error if JAX finds another kind."""


@settings.with_optional_fields_of(ModelConfig)
@dataclass(frozen=True)
class ArchitectureOverrides(settings.Extended):
    """Changes to the `ModelConfig` that a preset or checkpoint gives."""

    pretraining_heads: bool = True
    """`false` leaves out a checkpoint's masked-LM, next-sentence and discriminator heads."""

    def apply(self, config: ModelConfig) -> ModelConfig:
        given = {key: value for key in vars(config) if (value := getattr(self, key)) is not None}
        return dataclasses.replace(config, **given)


@dataclass(frozen=True)
class RunConfig(settings.Extended):
    """A run's config, with an attribute for each section. Each task adds its own, such as `run.span`.

    Examples:
        >>> bertjax.RunConfig().train.batch_size
        32
    """

    task: str | None = None
    """`pretrain`, `faq`, [a fine-tuning task](tasks.md), or `MODULE:CLASS`. `eval` and `predict` take it from the
    model."""
    model: ModelSource | None = None
    """A Hub name or a [checkpoint](checkpoints.md); or, for fresh weights, a preset or a bare `config.json`."""
    output: str | None = None
    """The run's [folder](formats.md#training-output), which may be a `gs://` path."""
    overwrite: bool = False
    """`true` starts afresh in an `output` that holds another run, and deletes what that run wrote."""
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    lora: LoraConfig = LoraConfig()
    distill: DistillConfig = DistillConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    architecture: ArchitectureOverrides = ArchitectureOverrides()
    compute: ComputeConfig = ComputeConfig()
    cluster: ClusterConfig = ClusterConfig()
    given: frozenset[str] = dataclasses.field(default=frozenset(), metadata=settings.NOT_A_KEY)
    """The keys that were set, even if to their defaults"""

    def dotted(self) -> dict[str, Any]:
        return {key: value for key, value in settings.dotted(dataclasses.asdict(self)).items() if key != "given"}

    def given_in(self, section: str) -> dict[str, Any]:
        names = (key.split(".")[1] for key in self.given if key.startswith(f"{section}."))
        return {name: getattr(getattr(self, section), name) for name in names}

    def report_unused(self, used: Collection[str], user: str) -> None:
        """Name the keys that were set and are not `used`, where a section's name stands for all its keys."""
        unused = sorted(key for key in self.given if key not in used and key.partition(".")[0] not in used)
        if for_training := [key for key in unused if key.startswith(_FOR_TRAINING)]:
            notice(f"only `bertjax train` uses {', '.join(for_training)}")
        if others := [key for key in unused if key not in for_training]:
            notice(f"{user} does not use {', '.join(others)}")


ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None

# Setting one of these replaces the other, so `train.steps=10` works on a file that gives epochs.
_ALTERNATIVES = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_ALTERNATIVES |= {"data.eval": "data.eval_share", "data.eval_share": "data.eval"}


def read_run_config(source: ConfigSource = None, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """The config in a TOML file or a mapping, with dotted `overrides` on top."""
    changes = settings.dotted(overrides or {})
    if isinstance(task := changes.get("task"), str) and ":" in task:
        registry.find_task(task)  # the file may have its section
    if source is None or isinstance(source, Mapping):
        values = settings.dotted(source or {})
    else:
        values = _read_toml(Path(source), changes)
    kept = {key: value for key, value in values.items() if _ALTERNATIVES.get(key) not in changes}
    return _build(kept | changes)


def given_models(source: ConfigSource, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the live models that a config has in place of names, by their keys."""
    values = settings.dotted(source) if isinstance(source, Mapping) else {}
    values |= settings.dotted(overrides or {})
    return {key: value for key, value in values.items() if _is_model(value)}


def _read_toml(path: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = settings.dotted(settings.parse_toml(text))
        # Checked here, so that the message can name the file.
        _build({key: value for key, value in values.items() if key != "task" or key not in changes})
    except (ValueError, BertjaxError) as error:
        raise BertjaxError(f"{path}: {error}") from None
    return values


def _build(values: Mapping[str, Any]) -> RunConfig:
    task = str(values.get("task"))
    wanted = {registry.find_task(task).name if ":" in task else task, *(key.partition(".")[0] for key in values)}
    sections = registry.sections(wanted - set(dir(RunConfig)))
    return dataclasses.replace(settings.build(_with_sections(*sections.items()), values), given=frozenset(values))


@functools.cache
def _with_sections(*sections: tuple[str, type]) -> type[RunConfig]:
    fields = [(name, kind, kind()) for name, kind in sections]
    return dataclasses.make_dataclass("RunConfig", fields, bases=(RunConfig,), frozen=True)
