"""The layers that Paddle users know, with Paddle's arguments and results, on Flax's layers and parameter layouts."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bertjax.base.errors import BertjaxError, suggest

Size = int | tuple[int, int]
DataFormat = Literal["NCHW", "NHWC"]
Act = str | Callable[[Array], Array] | None
Images = Float[Array, "_ _ _ _"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(nn, name) for name in ("relu", "relu6", "tanh", "sigmoid", "softmax", "softplus", "swish", "elu")},
    "gelu": lambda x: nn.gelu(x, approximate=False),
}


class Conv2D(nn.Module):
    """It is depthwise when `groups` is the number of input channels."""

    num_filters: int
    filter_size: Size
    stride: Size = 1
    padding: Size = 0
    dilation: Size = 1
    groups: int = 1
    use_bias: bool = True
    act: Act = None
    data_format: DataFormat = "NCHW"
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Images) -> Images:
        axis = _channel_axis(x, self.data_format, ranks=(4,))
        if x.shape[axis] % self.groups or self.num_filters % self.groups:
            sizes = f"the {x.shape[axis]} input channels and the {self.num_filters} filters"
            raise BertjaxError(f"groups is {self.groups}, which must divide {sizes}")
        x = jnp.moveaxis(x, axis, -1)
        reach = [(size - 1) * gap + 1 for size, gap in zip(_pair(self.filter_size), _pair(self.dilation), strict=True)]
        _padded_size(x, reach, self.padding)
        conv = nn.Conv(
            self.num_filters,
            _pair(self.filter_size),
            _pair(self.stride),
            _pair(self.padding),
            kernel_dilation=_pair(self.dilation),
            feature_group_count=self.groups,
            use_bias=self.use_bias,
            dtype=self.dtype,
        )
        nn.share_scope(self, conv)
        return _activate(jnp.moveaxis(conv(x), -1, axis), self.act)


class Pool2D(nn.Module):
    """With `ceil_mode` a last window may lie wholly in the padding. As in Paddle it stays, and means nothing."""

    pool_size: Size = 1
    pool_type: Literal["max", "avg"] = "max"
    pool_stride: Size = 1
    pool_padding: Size = 0
    global_pooling: bool = False
    ceil_mode: bool = False
    exclusive: bool = True
    """Whether an average leaves the padding out of its count"""
    data_format: DataFormat = "NCHW"

    def __call__(self, x: Images) -> Images:
        if self.pool_type not in ("max", "avg"):
            raise BertjaxError(f"pool_type must be 'max' or 'avg', not {self.pool_type!r}")
        axis = _channel_axis(x, self.data_format, ranks=(4,))
        x = jnp.moveaxis(x, axis, -1)
        if self.global_pooling:
            pooled = (jnp.max if self.pool_type == "max" else jnp.mean)(x, (1, 2), keepdims=True)
        else:
            pooled = self._in_windows(x)
        return jnp.moveaxis(pooled, -1, axis)

    @nn.nowrap
    def _in_windows(self, x: Images) -> Images:
        window, strides, pads = _pair(self.pool_size), _pair(self.pool_stride), _pair(self.pool_padding)
        padded = _padded_size(x, window, pads)
        overhang = [(k - size) % step * self.ceil_mode for size, k, step in zip(padded, window, strides, strict=True)]
        padding = [(pad, pad + over) for pad, over in zip(pads, overhang, strict=True)]
        if self.pool_type == "max":
            return nn.max_pool(x, window, strides, padding)
        if self.exclusive:
            return nn.avg_pool(x, window, strides, padding, count_include_pad=False)
        # Padding counts, but what `ceil_mode` adds beyond it never does.
        x = jnp.pad(x, [(0, 0), *((pad, pad) for pad in pads), (0, 0)])
        return nn.avg_pool(x, window, strides, [(0, over) for over in overhang], count_include_pad=False)


class FC(nn.Module):
    """A dense layer over all axes but the first `num_flatten_dims`."""

    size: int
    num_flatten_dims: int = 1
    use_bias: bool = True
    act: Act = None
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "... size"]:
        kept = self.num_flatten_dims
        if not 0 < abs(kept) < x.ndim:
            raise BertjaxError(f"num_flatten_dims is {kept}, and the input has {x.ndim} axes")
        dense = nn.Dense(self.size, self.use_bias, self.dtype)
        nn.share_scope(self, dense)
        return _activate(dense(x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))), self.act)


class BatchNorm(nn.Module):
    """The running statistics are in the `batch_stats` collection, which must be mutable while they are updated."""

    momentum: float = 0.9
    epsilon: float = 1e-5
    data_layout: DataFormat = "NCHW"
    use_global_stats: bool = False
    """Normalize by the running statistics in training too, and leave them as they are"""
    act: Act = None
    axis_name: str | tuple[str, ...] | None = None
    """The `pmap` or `shard_map` axes to take the batch's statistics over"""
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(
        self, x: Float[Array, "..."], is_test: bool = False, mask: Bool[Array, "..."] | None = None
    ) -> Float[Array, "..."]:
        """Where `mask` is false, as on padding, `x` adds nothing to the statistics."""
        norm = nn.BatchNorm(
            use_running_average=is_test or self.use_global_stats,
            axis=_channel_axis(x, self.data_layout, ranks=(2, 3, 4, 5)),
            momentum=self.momentum,
            epsilon=self.epsilon,
            dtype=self.dtype,
            axis_name=self.axis_name,  # type: ignore[arg-type]
            use_fast_variance=False,
        )
        if mask is not None and self.axis_name is not None:  # Flax would weigh devices equally, whatever their masks
            raise BertjaxError("BatchNorm takes a mask or an axis_name, not both; under jit it needs no axis_name")
        nn.share_scope(self, norm)
        return _activate(norm(x, mask=mask), self.act)


class Embedding(nn.Module):
    """`size` is rows and width. Row `padding_idx`, from the end if negative, reads as zeros and gets no gradient."""

    size: tuple[int, int]
    padding_idx: int | None = None
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, ids: Int[Array, "..."]) -> Float[Array, "... width"]:
        rows, width = self.size
        if self.padding_idx is not None and not -rows <= self.padding_idx < rows:
            raise BertjaxError(f"padding_idx is {self.padding_idx}, and the table has {rows} rows")
        if not isinstance(ids, jax.core.Tracer) and ((ids < 0) | (ids >= rows)).any():
            raise BertjaxError(f"the ids must be from 0 to {rows - 1}")
        table = nn.Embed(rows, width, self.dtype)
        nn.share_scope(self, table)
        vectors = table(jnp.where(ids < 0, rows, ids))  # a traced id that is out of range gives NaN, and never wraps
        return vectors if self.padding_idx is None else jnp.where(ids[..., None] == self.padding_idx % rows, 0, vectors)


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _padded_size(x: Images, window: Sequence[int], padding: Size) -> list[int]:
    """XLA gives an empty result where no window fits."""
    padded = [size + 2 * pad for size, pad in zip(x.shape[1:3], _pair(padding), strict=True)]
    if window[0] > padded[0] or window[1] > padded[1]:
        raise BertjaxError(f"the window, {list(window)}, is larger than the padded input, {padded}")
    return padded


def _channel_axis(x: Array, layout: DataFormat, ranks: tuple[int, ...]) -> int:
    if layout not in ("NCHW", "NHWC"):
        raise BertjaxError(f"the layout must be 'NCHW' or 'NHWC', not {layout!r}")
    if x.ndim not in ranks:
        raise BertjaxError(f"the input must be {layout}, and its shape is {list(x.shape)}")
    return 1 if layout == "NCHW" else -1


def _activate(x: Array, act: Act) -> Array:
    if isinstance(act, str):
        if act not in _ACTIVATIONS:
            raise BertjaxError(f"unknown activation {act!r}; pass a function, or {suggest(act, _ACTIVATIONS)}")
        return _ACTIVATIONS[act](x)
    return x if act is None else act(x)
