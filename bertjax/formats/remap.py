"""The one remapper. A format is a table of exact names and invertible operations, which serves both directions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertjax.core.errors import BertjaxError, some

Tensors = dict[str, np.ndarray]


class Operation(NamedTuple):
    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray], np.ndarray]


SAME = Operation(np.asarray, np.asarray)
TRANSPOSE = Operation(np.transpose, np.transpose)


@dataclass(frozen=True)
class Rule:
    """One of our tensors and its names in another format. `{layer}` stands for each layer's index.

    The first of `theirs` is the one written. The others are older spellings or tied copies: any one will do on
    reading, and those that are present must be equal.
    """

    ours: str
    theirs: tuple[str, ...]
    operation: Operation = SAME


@dataclass(frozen=True)
class Ignore:
    """A tensor that is no weight of ours, with the reason, and a check of what it must hold to be harmless."""

    theirs: str
    reason: str
    holds: Callable[[np.ndarray], bool] = lambda _: True


Table = Sequence[Rule | Ignore]


class Remapped(NamedTuple):
    tensors: Tensors
    """By our names, in float32"""
    unknown: list[str]
    """Source tensors that the table does not mention"""


def read(source: Mapping[str, np.ndarray], table: Table, layers: int) -> Remapped:
    """`source` under our names. Heads may be absent; the encoder may not."""
    tensors, missing, unknown = {}, [], dict.fromkeys(source)
    for rule in _expand(table, layers):
        names = [name for name in rule.theirs if name in source]
        for name in names:
            del unknown[name]
            if name != names[0] and not np.array_equal(source[name], source[names[0]], equal_nan=True):
                raise BertjaxError(f"{names[0]} and {name} must be the same tensor, but their values differ")
        if names:
            tensors[rule.ours] = _as_float32(names[0], rule.operation.read(source[names[0]]))
        elif rule.ours.startswith("encoder/"):
            missing.append(rule.theirs[0])
    if missing:
        raise BertjaxError(f"the encoder tensors {some(missing)} are missing")
    for entry in table:
        if isinstance(entry, Ignore) and entry.theirs in source:
            if not entry.holds(source[entry.theirs]):
                raise BertjaxError(f"{entry.theirs} should be {entry.reason}, but holds something else")
            del unknown[entry.theirs]
    return Remapped(tensors, list(unknown))


def write(tensors: Mapping[str, np.ndarray], table: Table, layers: int) -> Tensors:
    """Our tensors under the format's names."""
    rules = {rule.ours: rule for rule in _expand(table, layers)}
    if homeless := [name for name in tensors if name not in rules]:
        raise BertjaxError(f"this format has no place for {some(homeless)}")
    return {rules[name].theirs[0]: rules[name].operation.write(tensor) for name, tensor in tensors.items()}


def _expand(table: Table, layers: int) -> Iterator[Rule]:
    for rule in table:
        if isinstance(rule, Rule):
            for layer in range(layers if "{layer}" in rule.ours else 1):
                theirs = tuple(name.format(layer=layer) for name in rule.theirs)
                yield Rule(rule.ours.format(layer=layer), theirs, rule.operation)


def _as_float32(name: str, tensor: np.ndarray) -> np.ndarray:
    if "float" not in tensor.dtype.name:
        raise BertjaxError(f"{name} holds {tensor.dtype.name} values; quantized weights cannot be read")
    return tensor.astype(np.float32, copy=False)
