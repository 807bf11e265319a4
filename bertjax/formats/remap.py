"""The one remapper. A format is a table of exact names and invertible operations, which serves both directions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.core.checkpoint import Fate
from bertjax.formats.containers.stored import Source

Tensors = dict[str, np.ndarray]
LAYER = "encoder/layer_{layer}"


class Operation(NamedTuple):
    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray], np.ndarray]
    note: str = ""
    """What reading leaves out"""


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
    parts: tuple[str, ...] = ()
    """For a fused tensor, the values of `{part}` in `ours`. The operation stacks them on a first axis."""
    shard_axis: int | None = None
    """The axis of their tensor that tensor-parallel ranks divide; None if each holds a copy"""

    @property
    def our_names(self) -> tuple[str, ...]:
        return tuple(self.ours.replace("{part}", part) for part in self.parts) or (self.ours,)


@dataclass(frozen=True)
class Ignore:
    """Tensors that are no weights of ours, the reason, and a check of what they must hold to be harmless."""

    pattern: str
    reason: str
    holds: Callable[[np.ndarray], bool] | None = None


Table = Sequence[Rule | Ignore]


class Remapped(NamedTuple):
    tensors: Tensors
    """By our names, in float32"""
    fates: dict[str, Fate]
    unknown: list[str]
    """Source tensors that the table does not mention"""


def dense(ours: str, kernel: str, bias: str, operation: Operation = SAME) -> list[Rule]:
    return [Rule(f"{ours}/kernel", (kernel,), operation), Rule(f"{ours}/bias", (bias,))]


def norm(ours: str, theirs: Sequence[str], scales: Sequence[str], biases: Sequence[str]) -> list[Rule]:
    """A layer norm under each spelling of its own name and of its two tensors' names."""
    return [
        Rule(f"{ours}/{leaf}", tuple(module + ending for module in theirs for ending in endings))
        for leaf, endings in (("scale", scales), ("bias", biases))
    ]


def read(source: Source, table: Table, layers: int | None = None) -> Remapped:
    """`source` under our names, with as many layers as it has unless told. Heads may be absent; the encoder may not."""
    layers = count_layers(source, table) if layers is None else min(layers, len(source))
    tensors: Tensors = {}
    fates, missing = {}, []
    for rule in expand(table, layers):
        if not (names := [name for name in rule.theirs if name in source]):
            missing += [rule.theirs[0]] if rule.ours.startswith("encoder/") else []
            continue
        tensor = np.asarray(source[names[0]])
        tensors.update(zip(rule.our_names, _convert(names[0], tensor, rule), strict=True))
        fates[names[0]] = Fate(tensor.shape, rule.our_names, rule.operation.note)
        for name in names[1:]:
            if not is_same(tensor, np.asarray(source[name])):
                raise BertjaxError(f"{names[0]} and {name} must be the same tensor, but their values differ")
            fates[name] = Fate(tensor.shape, note=f"a copy of {names[0]}")
    if missing:
        raise BertjaxError(f"the encoder tensors {some(missing)} are missing")
    for entry in table:
        if isinstance(entry, Ignore):
            for name in [name for name in source if name not in fates and fnmatchcase(name, entry.pattern)]:
                if entry.holds and not entry.holds(np.asarray(source[name])):
                    raise BertjaxError(f"{name} should be {entry.reason}, but holds something else")
                fates[name] = Fate(source[name].shape, note=entry.reason)
    return Remapped(tensors, fates, [name for name in source if name not in fates])


def write(tensors: Mapping[str, np.ndarray], table: Table, layers: int) -> Tensors:
    """Our tensors under the format's names, in the table's order."""
    rules = [rule for rule in expand(table, layers) if all(name in tensors for name in rule.our_names)]
    placed = {name for rule in rules for name in rule.our_names}
    if homeless := [name for name in tensors if name not in placed]:
        raise BertjaxError(f"it has no place for {some(homeless)}")
    return {
        rule.theirs[0]: rule.operation.write(
            np.stack([tensors[name] for name in rule.our_names]) if rule.parts else tensors[rule.ours]
        )
        for rule in rules
    }


def expand(table: Table, layers: int) -> Iterator[Rule]:
    """The table's rules, with one for each layer."""
    for rule in table:
        if isinstance(rule, Rule):
            yield from (_in_layer(rule, layer) for layer in range(layers if "{layer}" in rule.ours else 1))


def count_layers(source: Source, table: Table) -> int:
    rules = [rule for rule in table if isinstance(rule, Rule) and "{layer}" in rule.ours]
    layers = 0
    while any(name in source for rule in rules for name in _in_layer(rule, layers).theirs):
        layers += 1
    return max(layers, 1)


def is_same(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other) or (one.shape == other.shape and one.tobytes() == other.tobytes())  # NaN


def _in_layer(rule: Rule, layer: int) -> Rule:
    ours, *theirs = (
        name.replace("{layer}", str(layer)).replace("{layer + 1}", str(layer + 1)) for name in (rule.ours, *rule.theirs)
    )
    return dataclasses.replace(rule, ours=ours, theirs=tuple(theirs))


def _convert(name: str, tensor: np.ndarray, rule: Rule) -> list[np.ndarray]:
    if tensor.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise BertjaxError(f"{name} holds {tensor.dtype.name} values; quantized weights cannot be read")
    try:
        if tensor.ndim != (1 if rule.ours.endswith(("/bias", "/scale")) else 2) or not tensor.size:
            raise ValueError
        converted = rule.operation.read(tensor.astype(np.float32, copy=False))
    except ValueError:
        raise BertjaxError(f"{name} has the shape {tensor.shape}, which does not fit the model") from None
    return list(converted) if rule.parts else [converted]
