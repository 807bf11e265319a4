"""Attention within packed rows as a Pallas TPU kernel, forward and backward, with dropout.

BERT's rows are short, so a head's whole score matrix fits in VMEM: there is no online softmax, and scores never
reach HBM. Blocks come straight from `[rows, length, hidden]`, 128 lanes (two 64-wide heads) at a time.

Scores are held as `[keys, queries]`. The softmax then reduces over sublanes, which is elementwise work, its
statistics are compact lane vectors, and a head's values are whole sublanes of a transposed tile.

With a window, each tile of queries meets only the keys near it. `relative_tpu` adds relative positions.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from bertjax.nn.dropout import MaskRule, Seed, keeps
from bertjax.nn.kernels import blocks, vmem
from bertjax.nn.kernels.attention_reference import HIDDEN_SCORE, SequenceIds, Tokens, dropout_words
from bertjax.nn.kernels.relative import Kind, Terms, kind_of
from bertjax.nn.kernels.relative_tpu import Form, Head, form_of
from bertjax.nn.kernels.tiles import LANES, SCORES_PER_STEP, Ref, Static, along_keys, dot, head_tiles, only

MAX_LENGTH = 512


class Band(NamedTuple):
    """Queries whose scores are computed together, and all the keys that they may see."""

    queries: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.keys.stop - self.keys.start, self.queries.stop - self.queries.start


class _Layout(NamedTuple):
    static: Static
    window: int | None
    relative: Kind
    width: int
    """The lanes of a grid step"""


class Masks(NamedTuple):
    sequence_ids: Ref
    key_words: Ref
    query_words: Ref


def obstacle(length: int, hidden: int, heads: int, dtype: DTypeLike, relative: Kind) -> str | None:
    """Why the kernel cannot take this shape, or None if it can."""
    if length > MAX_LENGTH:
        return f"it takes rows of up to {MAX_LENGTH}"
    if reason := width_obstacle(hidden, heads):
        return reason
    padded = length + -length % LANES
    need = _vmem_need((padded, LANES), dtype, hidden // heads, None, relative)
    return f"one tile of heads needs {need / vmem.MIB:.1f} MiB of the chip's memory" if need > vmem.BUDGET else None


def width_obstacle(hidden: int, heads: int) -> str | None:
    """Why the heads do not fill whole tiles, or None if they do."""
    if hidden % LANES:
        return f"the hidden size {hidden} is not a multiple of {LANES}"
    if hidden // heads not in (32, 64, 128):
        return f"the head size {hidden // heads} is not 32, 64 or 128"
    return None


def attend(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    sequence_ids: SequenceIds,
    *,
    heads: int,
    rate: float = 0.0,
    seed: Seed | None = None,
    window: int | None = None,
    relative: Terms | None = None,
    mask_rule: MaskRule = keeps,
    interpret: bool = False,
) -> Tokens:
    """`attention_reference.attend`, down to the dropout mask."""
    rows, length, hidden = query.shape
    static = Static(hidden // heads, 0.0 if seed is None else rate, mask_rule, interpret)
    query_words, key_words = dropout_words(jnp.uint32(0) if seed is None else seed, rows, heads, length)
    masks = Masks(sequence_ids[:, None].astype(jnp.int32), key_words, query_words)
    qkv: tuple[Tokens, ...] = query, key, value
    if length % LANES:
        qkv = tuple(blocks.pad(x, LANES) for x in qkv)
        words = (blocks.pad(x, LANES, axis=-1) for x in (key_words, query_words))
        masks = Masks(blocks.padded_ids(sequence_ids, LANES)[:, None], *words)
    padded = qkv[0].shape[1]
    form = None if relative is None else form_of(relative, padded, static.head_size)
    kind = kind_of(relative)
    layout = _Layout(static, window, kind, _block_width(qkv[0], static.head_size, window, kind))
    masks = masks._replace(query_words=masks.query_words.reshape(rows, hidden // layout.width, -1, padded))
    return _attend(layout, masks, qkv, form)[:, :length]


def bands(length: int, window: int | None, relative: Kind) -> list[Band]:
    """The scores that a head computes. Relative positions are added to whole rows, so there a window only masks."""
    # Rounded to half a tile, so that a band within the row has whole tiles of keys.
    reach = length if window is None or relative != "none" else window + -window % (LANES // 2)
    if reach + LANES >= length:
        return [Band(slice(0, length), slice(0, length))]
    found = []
    for start in range(0, length, LANES):
        keys = slice(max(start - reach, 0), min(start + LANES + reach, length))
        found.append(Band(slice(start, start + LANES), keys))
    return found


def trace_alone(device: jax.Device, passes: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A kernel's passes for arguments of these shapes, ready to lower for a device that need not be attached."""
    mesh, whole = Mesh(np.array([device]), ("chip",)), PartitionSpec()
    sharding = NamedSharding(mesh, whole)
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    on_chip = jax.jit(jax.shard_map(passes, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))
    return on_chip.trace(*placed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(layout: _Layout, masks: Masks, qkv: tuple[Tokens, ...], form: Form | None) -> Tokens:
    return _forward(layout, masks, qkv, form)[0]


def _forward(layout: _Layout, masks: Masks, qkv: tuple[Tokens, ...], form: Form | None) -> tuple[Tokens, Any]:
    results = qkv[0], jax.ShapeDtypeStruct(masks.query_words.shape, jnp.float32)
    (out, log_sums), _ = _launch(_attention_forward, layout, (masks, qkv), form, results)
    return out, (masks, qkv, out, log_sums, form)


def _backward(layout: _Layout, saved: Any, out_grad: Tokens) -> tuple[None, tuple[Tokens, ...], Form | None]:
    masks, qkv, out, log_sums, form = saved
    inputs = masks, qkv, out, log_sums, out_grad
    sums = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), form)
    qkv_grads, sums = _launch(_attention_backward, layout, inputs, form, qkv, sums)
    scale = _score_grad_scale(layout.static)
    return None, qkv_grads, jax.tree.map(lambda total, x: (total * scale).astype(x.dtype), sums, form)


_attend.defvjp(_forward, _backward)


def _block_width(tokens: Tokens, head_size: int, window: int | None, relative: Kind) -> int:
    """The most lanes whose scores are few enough for one step, and whose buffers fit in every chip's VMEM."""
    _, length, hidden = tokens.shape
    scores = sum(math.prod(band.shape) for band in bands(length, window, relative))

    def fits(width: int) -> bool:
        # With relative positions, a chip's two cores can divide only the groups between them, and not the rows.
        if relative != "none" and hidden // width % 2:
            return False
        need = _vmem_need((length, width), tokens.dtype, head_size, window, relative)
        return width // head_size * scores <= SCORES_PER_STEP and need <= vmem.BUDGET

    widths = (width for width in range(LANES, hidden + 1, LANES) if hidden % width == 0)
    return max(filter(fits, widths), default=LANES)


def _vmem_need(block: tuple[int, int], dtype: DTypeLike, head_size: int, window: int | None, relative: Kind) -> int:
    """The bytes that the backward pass, which is the larger one, needs for blocks of this length and width."""
    length, width = block
    heads = width // head_size
    buffers: list[vmem.Buffer] = [(block, dtype)] * 8  # query, key, value, output, and their gradients
    buffers += [((heads, length), jnp.float32), ((1, length), jnp.int32)] * 2  # log sums, ids and dropout's words
    if relative == "bias":
        buffers += [((heads, 2 * length - LANES, LANES), jnp.float32)] * 2
    if relative == "disentangled":
        buffers += [((width, 2 * length), dtype), ((width, 2 * length), jnp.float32)] * 2
    return vmem.need(buffers, scores=max(math.prod(band.shape) for band in bands(length, window, relative)))


def _launch(
    kernel: Callable[..., None],
    layout: _Layout,
    inputs: tuple[Any, ...],
    form: Form | None,
    results: tuple[Any, ...],
    sums: Form | None = None,
) -> Any:
    """Run `kernel` on each row and group of heads, for arrays shaped like `results`, and `sums` over all rows."""
    rows, length, hidden = results[0].shape
    groups = hidden // layout.width
    # With relative positions a group takes its rows in turn, so that its tables and their sums stay in VMEM.
    grid = (rows, groups) if form is None else (groups, rows)

    def spec(shape: tuple[int | None, ...], place: Callable[[Any, Any], tuple[Any, ...]]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, place if form is None else lambda group, row: place(row, group))

    def of_row(array: Any) -> pl.BlockSpec:
        if array.ndim == 4:  # [rows, groups, heads, length]
            return spec((None, None, *array.shape[2:]), lambda row, group: (row, group, 0, 0))
        if array.shape[1] == 1:  # [rows, 1, length]
            return spec((None, 1, length), lambda row, group: (row, 0, 0))
        return spec((None, length, layout.width), lambda row, group: (row, 0, group))

    def of_group(array: Any) -> pl.BlockSpec:
        first, *rest = array.shape
        return spec((first // groups, *rest), lambda row, group: (group, *[0] * len(rest)))

    return pl.pallas_call(
        functools.partial(kernel, layout),
        grid=grid,
        in_specs=(jax.tree.map(of_row, inputs), jax.tree.map(of_group, form)),
        out_specs=(jax.tree.map(of_row, results), jax.tree.map(of_group, sums)),
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (results, sums)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel" if sums is None else "arbitrary")
        ),
        interpret=layout.static.interpret,
        name=kernel.__name__.lstrip("_"),
    )(inputs, form)


def _attention_forward(layout: _Layout, inputs: Any, form: Form | None, results: Any, _: None) -> None:
    masks, qkv = inputs
    out, log_sums = results
    static = layout.static
    for band in bands(out.shape[0], layout.window, layout.relative):
        visible, keep_mask = _read_masks(layout, masks, band)
        for lanes, heads in head_tiles(out, static):
            q, k, v = _read_tile(qkv, band, lanes)
            q_t, v_t, mixed = q.T, v.T, []
            for head, part in heads:
                scores = dot(k, only(q_t, part))
                if form is not None:
                    scores += form.scores(Head(head.start, lanes, part, q, k))
                scores = jnp.where(visible, scores, HIDDEN_SCORE)
                peak = scores.max(0, keepdims=True)
                weights = jnp.exp2((scores - peak) * static.exponent_scale)
                total = weights.sum(0, keepdims=True)
                log_sums[head, band.queries] = peak * static.exponent_scale + jnp.log2(total)
                kept = jnp.where(keep_mask(head), weights, 0) if static.rate else weights
                # Dividing after the matmul touches `head_size` numbers a query, not `length`.
                mixed.append(dot(v_t[part], kept.astype(v.dtype)) * (1 / (total * (1 - static.rate))))
            out[band.queries, lanes] = jnp.concatenate(mixed).astype(out.dtype).T


def _attention_backward(layout: _Layout, inputs: Any, form: Form | None, results: Any, sums: Any) -> None:
    masks, qkv, out, log_sums, out_grad = inputs
    q_grad, k_grad, v_grad = results
    static = layout.static
    boost = 1 / (1 - static.rate)  # dropout's, applied to the small results
    scale = _score_grad_scale(static)
    row = bands(out.shape[0], layout.window, layout.relative)
    masks_by_band = [_read_masks(layout, masks, band) for band in row]
    if sums is not None:
        pl.when(pl.program_id(1) == 0)(lambda: _clear(sums))

    def band_grads(number: int, lanes: slice, heads: list[tuple[slice, slice]]) -> list[Array]:
        """The tile's gradients of the band's queries, keys and values, transposed and not yet scaled."""
        band = row[number]
        visible, keep_mask = masks_by_band[number]
        q, k, v = _read_tile(qkv, band, lanes)
        q_t, k_t, grad_t = q.T, k.T, out_grad[band.queries, lanes].T
        # The softmax gradient needs each query's weighted mean of `weight_grads`, which is `out . out_grad`.
        products = grad_t.astype(jnp.float32) * out[band.queries, lanes].T.astype(jnp.float32)
        q_grads, k_grads, v_grads = [], [], []
        for head, part in heads:
            own = Head(head.start, lanes, part, q, k)
            scores = dot(k, only(q_t, part))
            if form is not None:
                scores += form.scores(own)
            exponents = scores * static.exponent_scale - log_sums[head, band.queries]
            kept = weights = jnp.where(visible, jnp.exp2(exponents), 0)
            weight_grads = dot(v, only(grad_t, part))
            if static.rate:
                keep = keep_mask(head)
                kept, weight_grads = jnp.where(keep, weights, 0), jnp.where(keep, weight_grads, 0)
            mean = products[part].sum(0, keepdims=True) / boost
            score_grads = weights * (weight_grads - mean)
            rounded = score_grads.astype(q.dtype)
            q_grads.append(dot(k_t[part], rounded))
            k_grads.append(dot(q_t[part], rounded, over=1))
            v_grads.append(dot(grad_t[part], kept.astype(q.dtype), over=1))
            if form is not None and (more := form.pull_back(own, score_grads, sums)):
                q_grads[-1] += more[0]
                k_grads[-1] += more[1]
        return [jnp.concatenate(grads) for grads in (q_grads, k_grads, v_grads)]

    for lanes, heads in head_tiles(out, static):
        q_grads, k_grads, v_grads = zip(*(band_grads(n, lanes, heads) for n in range(len(row))), strict=True)
        q_grad[:, lanes] = (jnp.concatenate(q_grads, axis=1) * scale).astype(q_grad.dtype).T
        k_grad[:, lanes] = _by_key(k_grads, row, scale, k_grad.dtype)
        v_grad[:, lanes] = _by_key(v_grads, row, boost, v_grad.dtype)


def _by_key(grads: tuple[Array, ...], row: list[Band], scale: float, dtype: Any) -> Array:
    """`[keys, lanes]`, from each band's `[lanes, keys]`. Neighbouring bands share some keys."""
    if len(row) == 1:  # which can be rounded first, so that half as much is transposed
        return (grads[0] * scale).astype(dtype).T
    cuts = sorted({end for band in row for end in (band.keys.start, band.keys.stop)})
    by_band = [(band.keys, grad.T) for band, grad in zip(row, grads, strict=True)]
    pieces = []
    for start, stop in itertools.pairwise(cuts):
        shares = [
            grad[start - keys.start : stop - keys.start] for keys, grad in by_band if keys.start <= start < keys.stop
        ]
        pieces.append(sum(shares[1:], shares[0]))
    return (jnp.concatenate(pieces) * scale).astype(dtype)


def _score_grad_scale(static: Static) -> float:
    """What the backward pass leaves out of `score_grads`: dropout's boost, and the scale of the raw scores."""
    return 1 / (1 - static.rate) / math.sqrt(static.head_size)


def _read_tile(qkv: tuple[Ref, ...], band: Band, lanes: slice) -> tuple[Array, Array, Array]:
    query, key, value = qkv
    return query[band.queries, lanes], key[band.keys, lanes], value[band.keys, lanes]


def _read_masks(layout: _Layout, masks: Masks, band: Band) -> tuple[Array, Callable[[slice], Array]]:
    """Which keys each query sees, and the function that gives a head's dropout mask."""
    static = layout.static
    key_ids = along_keys(masks.sequence_ids[...])[band.keys, band.queries]
    key_words = along_keys(masks.key_words[...])[band.keys, band.queries]
    visible = key_ids == masks.sequence_ids[:, band.queries]
    if layout.window is not None:
        key_places, query_places = (jax.lax.broadcasted_iota(jnp.int32, band.shape, axis) for axis in (0, 1))
        visible &= abs(key_places - query_places + (band.keys.start - band.queries.start)) <= layout.window
    return visible, lambda head: static.mask_rule(masks.query_words[head, band.queries], key_words, static.rate)


def _clear(refs: Form) -> None:
    for ref in refs:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)
