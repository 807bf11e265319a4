"""The layers that Paddle users know, with Paddle's arguments and results, on Flax's layers and parameter layouts."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Integer

from bertjax.base.errors import BertjaxError, suggest

Size = int | Sequence[int]
DataFormat = Literal["NCHW", "NHWC"]
Act = str | Callable[[Array], Array] | None
Input = Float[Array | np.ndarray, "..."]
Images = Float[Array, "_ _ _ _"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(nn, name) for name in ("relu", "relu6", "tanh", "sigmoid", "softmax", "softplus", "swish", "elu")},
    "gelu": lambda x: nn.gelu(x, approximate=False),
}


class Conv2D(nn.Module):
    """A convolution over images. Each size is one number, or a height and a width.

    Args:
        num_filters: The output channels.
        filter_size, stride, padding, dilation: The window's size, its step, the zeros on each side, and its spacing.
        groups: How many parts the channels are split into. It is depthwise when that is the number of input channels.
        use_bias, act: Whether to add a bias; and an activation after it, by name or as a function.
        data_format, dtype: "NCHW" or "NHWC"; and the type to compute in.

    Returns:
        Images in the same format, with `num_filters` channels.

    Examples:
        >>> bertjax.nn.Conv2D(8, 3, act="relu").init_with_output(jax.random.key(0), jnp.ones((2, 3, 5, 5)))[0].shape
        (2, 8, 3, 3)
    """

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
    def __call__(self, x: Input) -> Images:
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
    """The maximum or mean of each window of an image. Each size is one number, or a height and a width.

    Args:
        pool_size, pool_stride, pool_padding: The window's size, its step, and the padding on each side.
        pool_type: "max" or "avg".
        global_pooling: Whether the window is the whole image.
        ceil_mode: Whether a last window may overhang. As in Paddle, one wholly in the padding stays, and means nothing.
        exclusive: Whether an average leaves the padding out of its count.
        data_format: "NCHW" or "NHWC".

    Returns:
        Images in the same format, with a value for each window and channel.

    Examples:
        >>> bertjax.nn.Pool2D(2, pool_stride=2).apply({}, jnp.arange(8.0).reshape(1, 1, 2, 4)).tolist()
        [[[[5.0, 7.0]]]]
    """

    pool_size: Size = 1
    pool_type: str = "max"
    pool_stride: Size = 1
    pool_padding: Size = 0
    global_pooling: bool = False
    ceil_mode: bool = False
    exclusive: bool = True
    data_format: DataFormat = "NCHW"

    def __call__(self, x: Input) -> Images:
        if self.pool_type not in ("max", "avg"):
            raise BertjaxError(f"pool_type must be 'max' or 'avg', not {self.pool_type!r}")
        axis = _channel_axis(x, self.data_format, ranks=(4,))
        x = jnp.moveaxis(x, axis, -1)
        if self.global_pooling:
            reduce = jnp.max if self.pool_type == "max" else jnp.mean
            pooled = reduce(x, (1, 2), keepdims=True)
        else:
            pooled = self._in_windows(x)
        return jnp.moveaxis(pooled, -1, axis)

    @nn.nowrap
    def _in_windows(self, x: Images) -> Images:
        window = _pair(self.pool_size)
        strides = _pair(self.pool_stride)
        pads = _pair(self.pool_padding)
        padded = _padded_size(x, window, pads)
        overhang = [0, 0]
        if self.ceil_mode:
            overhang = [(reach - size) % step for size, reach, step in zip(padded, window, strides, strict=True)]
        padding = [(pad, pad + over) for pad, over in zip(pads, overhang, strict=True)]
        if self.pool_type == "max":
            return nn.max_pool(x, window, strides, padding)
        if self.exclusive:
            return nn.avg_pool(x, window, strides, padding, count_include_pad=False)
        # Padding counts, but what `ceil_mode` adds beyond it never does.
        x = jnp.pad(x, [(0, 0), *((pad, pad) for pad in pads), (0, 0)])
        return nn.avg_pool(x, window, strides, [(0, over) for over in overhang], count_include_pad=False)


class FC(nn.Module):
    """A dense layer over the input's last axes, flattened.

    Args:
        size: The output's width.
        num_flatten_dims: How many leading axes are kept.
        use_bias, act, dtype: As for `Conv2D`.

    Returns:
        The kept axes, and then one of `size`.

    Examples:
        >>> bertjax.nn.FC(7).init_with_output(jax.random.key(0), jnp.ones((2, 3, 4)))[0].shape
        (2, 7)
    """

    size: int
    num_flatten_dims: int = 1
    use_bias: bool = True
    act: Act = None
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Input) -> Float[Array, "... size"]:
        kept = self.num_flatten_dims
        if not 0 < abs(kept) < x.ndim:
            raise BertjaxError(f"num_flatten_dims is {kept}, and the input has {x.ndim} axes")
        dense = nn.Dense(self.size, self.use_bias, self.dtype)
        nn.share_scope(self, dense)
        return _activate(dense(x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))), self.act)


class BatchNorm(nn.Module):
    """Batch normalization. The running statistics are in `batch_stats`, which must be mutable while they are updated.

    Args:
        momentum, epsilon: The share of the running statistics that a step keeps; and what is added to the variance.
        data_layout, act, dtype: As `data_format`, `act` and `dtype` for `Conv2D`.
        use_global_stats: Normalize by the running statistics in training too, and leave them as they are.
        axis_name: The `pmap` or `shard_map` axes to take the batch's statistics over.

    Returns:
        The input with each channel normalized, scaled and shifted.

    Examples:
        >>> norm, x = bertjax.nn.BatchNorm(epsilon=0.0), jnp.array([[1.0], [3.0]])
        >>> norm.apply(norm.init(jax.random.key(0), x), x, mutable="batch_stats")[0].round(3).tolist()
        [[-1.0], [1.0]]
    """

    momentum: float = 0.9
    epsilon: float = 1e-5
    data_layout: DataFormat = "NCHW"
    use_global_stats: bool = False
    act: Act = None
    axis_name: str | tuple[str, ...] | None = None
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Input, is_test: bool = False, mask: Bool[Array | np.ndarray, "..."] | None = None) -> Array:
        """Normalize `x`. Where `mask` is false, as on padding, it adds nothing to the statistics."""
        norm = nn.BatchNorm(
            use_running_average=is_test or self.use_global_stats,
            axis=_channel_axis(x, self.data_layout, ranks=(2, 3, 4, 5)),
            momentum=self.momentum,
            epsilon=self.epsilon,
            dtype=self.dtype,
            axis_name=self.axis_name,  # type: ignore[arg-type]
            use_fast_variance=False,
        )
        if mask is not None and self.axis_name is not None:  # Flax would weigh devices equally, whatever their masks.
            raise BertjaxError("BatchNorm takes a mask or an axis_name, not both; under jit it needs no axis_name")
        nn.share_scope(self, norm)
        return _activate(norm(x, mask=mask), self.act)  # type: ignore[arg-type]


class Embedding(nn.Module):
    """A table of vectors, looked up by id.

    Args:
        size: The table's rows and width.
        padding_idx: A row, from the end if negative, that reads as zeros and gets no gradient.
        dtype: The type of the result.

    Returns:
        A vector for each id.

    Examples:
        >>> bertjax.nn.Embedding((9, 2), padding_idx=0).init_with_output(jax.random.key(0), jnp.array([0]))[0].tolist()
        [[0.0, 0.0]]
    """

    size: Sequence[int]
    padding_idx: int | None = None
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, ids: Integer[Array | np.ndarray, "*ids"]) -> Float[Array, "*ids width"]:
        rows, width = self.size
        if self.padding_idx is not None and not -rows <= self.padding_idx < rows:
            raise BertjaxError(f"padding_idx is {self.padding_idx}, and the table has {rows} rows")
        if not isinstance(ids, jax.core.Tracer) and ((ids < 0) | (ids >= rows)).any():
            raise BertjaxError(f"the ids must be from 0 to {rows - 1}")
        table = nn.Embed(rows, width, self.dtype)
        nn.share_scope(self, table)
        vectors = table(jnp.where(ids < 0, rows, ids))  # A traced id that is out of range gives NaN, and never wraps.
        if self.padding_idx is None:
            return vectors
        return jnp.where(ids[..., None] == self.padding_idx % rows, 0, vectors)


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _padded_size(x: Images, window: Sequence[int], padding: Size) -> list[int]:
    """Return the padded height and width. Refuse a window that does not fit, for which XLA gives an empty result."""
    padded = [size + 2 * pad for size, pad in zip(x.shape[1:3], _pair(padding), strict=True)]
    if window[0] > padded[0] or window[1] > padded[1]:
        raise BertjaxError(f"the window, {list(window)}, is larger than the padded input, {padded}")
    return padded


def _channel_axis(x: Input, layout: DataFormat, ranks: tuple[int, ...]) -> int:
    """Return the axis of the channels, after checking the layout and the input's rank."""
    if layout not in ("NCHW", "NHWC"):
        raise BertjaxError(f"the layout must be 'NCHW' or 'NHWC', not {layout!r}")
    if x.ndim not in ranks:
        raise BertjaxError(f"the input must be {layout}, and its shape is {list(x.shape)}")
    return 1 if layout == "NCHW" else -1


def _activate(x: Array, act: Act) -> Array:
    if act is None:
        return x
    if not isinstance(act, str):
        return act(x)
    if act not in _ACTIVATIONS:
        raise BertjaxError(f"unknown activation {act!r}; pass a function, or {suggest(act, _ACTIVATIONS)}")
    return _ACTIVATIONS[act](x)
