"""What a model computes. How it is computed (dtype, kernels, mesh) belongs to the run."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self

from bertjax.base.errors import BertjaxError
from bertjax.base.settings import Count, Natural, Positive, Rate

# Never plain "gelu": frameworks disagree on which function that is.
Activation = Literal["gelu_erf", "gelu_tanh", "relu"]
NormPosition = Literal["post", "pre"]
PooledActivation = Literal["tanh", "relu", "none"]
PoolerKind = Literal["cls", "textcnn"]


@dataclass(frozen=True)
class ModelConfig:
    """The architecture of a BERT encoder. The defaults are BERT-base.

    Args:
        vocab_size: Rows of the word table. It and every other field mean what the `architecture` key of the same
            name does in docs/config.md.

    Example:
        >>> config = bertjax.ModelConfig(hidden_size=128, num_layers=2, num_heads=2, intermediate_size=512)
        >>> config.head_size, dataclasses.replace(config, num_heads=4).head_size
        (64, 32)
    """

    vocab_size: Count = 30522
    hidden_size: Count = 768
    num_layers: Natural = 12
    num_heads: Count = 12
    intermediate_size: Count = 3072
    max_positions: Count = 512
    type_vocab_size: Natural = 2  # 0: the model has no token types, and ignores them
    activation: Activation = "gelu_erf"
    norm_epsilon: Positive = 1e-12
    # "pre" is Megatron's layout: no norm on the embeddings, one before each sublayer and one at the end.
    norm_position: NormPosition = "post"
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.1
    classifier_dropout: Rate = 0.1
    init_std: Positive = 0.02
    masked_lm_activation: Activation | None = None  # None: the layers' own. Megatron mixes the two GELUs.
    pooler_activation: PooledActivation = "tanh"  # DistilBERT's is ReLU
    pooler: PoolerKind = "cls"
    cnn_filters: Count = 128
    cnn_widths: tuple[Count, ...] = (1, 2, 3)
    position_offset: Natural = 0  # what `position_ids` call the table's first row: RoBERTa's padding id plus 1
    family: str | None = None  # the `model_type` that it is written as. None: the built-in one that fits.

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_heads:
            raise BertjaxError(f"hidden_size {self.hidden_size} is not a multiple of num_heads {self.num_heads}")
        if not self.cnn_widths:
            raise BertjaxError("cnn_widths needs at least one width")

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def has_textcnn(self) -> bool:
        return self.pooler == "textcnn" or not self.num_layers

    def with_dropout(self, rate: float) -> Self:
        return dataclasses.replace(self, dropout=rate, attention_dropout=rate, classifier_dropout=rate)


@dataclass(frozen=True)
class Pooling:
    """How token vectors become one vector a text."""

    mode: Literal["mean", "cls", "max"] = "mean"
    normalize: bool = False
    activation: PooledActivation = "none"  # after the projection head, if the model has one


def _preset(layers: int, hidden: int) -> ModelConfig:
    return ModelConfig(num_layers=layers, hidden_size=hidden, num_heads=hidden // 64, intermediate_size=4 * hidden)


PRESETS = {
    "tiny": _preset(2, 128),
    "mini": _preset(4, 256),
    "small": _preset(4, 512),
    "medium": _preset(8, 512),
    "base": _preset(12, 768),
    "large": _preset(24, 1024),
    "textcnn": dataclasses.replace(_preset(0, 128), pooler="textcnn", pooler_activation="relu"),
}
