"""What `bench --suite` times, and the figures that there are to set beside it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

_TOKENS_A_DEVICE = 8192
# A CPU would take hours, so it gets a model and rows that only show that the suite runs.
_SMALL_MODEL = {"num_layers": 2, "hidden_size": 32, "num_heads": 1, "intermediate_size": 64, "vocab_size": 256}
_SMALL_SHARE = 16


class Workload(NamedTuple):
    title: str
    keys: Mapping[str, Any]
    length: int
    tokens: int = _TOKENS_A_DEVICE
    """For each device and training step"""
    trains: bool = True
    estimates: Mapping[str, float] = {}
    """MFU with collectives on four chips of a generation, by the TPU compiler, as in docs/results.md"""
    levanter: Mapping[str, float] = {}
    """Texts a second and chip, by generation, from the unreviewed logs in github.com/XenonMolecule/marin"""

    def config(self, devices: int) -> dict[str, Any]:
        return {**self.keys, "data.max_length": self.length, "train.batch_size": devices * self.tokens // self.length}

    def small(self) -> Self:
        return self._replace(
            title=f"Small {self.title}",
            keys={**self.keys, "architecture": _SMALL_MODEL},
            length=self.length // _SMALL_SHARE,
            tokens=self.tokens // _SMALL_SHARE,
        )


# As in configs/reference_*.toml and configs/modernbert_*.toml, which an installed package does not have.
_BERT = {"task": "pretrain", "model": "base", "train.learning_rate": 1e-4}
_CLASSIFIER = {"task": "classify", "model": "base"}
_MODERNBERT = {
    "task": "pretrain",
    "model": "modernbert-base",
    "pretrain.mask_rate": 0.3,
    "train.optimizer": "stable_adamw",
    "train.learning_rate": 3e-4,
    "train.warmup": 0.05,
    "train.decay": "wsd",
    "train.beta2": 0.98,
    "train.epsilon": 1e-6,
    "train.clip_norm": 0.0,
    "train.init": "depth_scaled",
}

WORKLOADS = (
    Workload("BERT-base, pretraining", _BERT, 128, estimates={"v5e": 0.60}),
    Workload("BERT-base, pretraining", _BERT, 512, estimates={"v5e": 0.59, "v6e": 0.26}),
    Workload("ModernBERT-base, pretraining", _MODERNBERT, 1024),
    Workload("ModernBERT-base, pretraining", _MODERNBERT, 8192),
    Workload("BERT-base, fine-tuning", _CLASSIFIER, 128, tokens=32 * 128),
    Workload("BERT-base, forward", _BERT, 128, trains=False),
    Workload("BERT-base, forward", _BERT, 512, trains=False),
    Workload("ModernBERT-base, forward", _MODERNBERT, 1024, trains=False, levanter={"v5e": 96.7, "v6e": 153.4}),
    Workload("ModernBERT-base, forward", _MODERNBERT, 8192, trains=False, levanter={"v5e": 11.8, "v6e": 21.5}),
)
