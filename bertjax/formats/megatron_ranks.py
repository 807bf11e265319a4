"""One model from the files of Megatron-LM's tensor-parallel ranks and pipeline stages."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bertjax.architectures import remap
from bertjax.architectures.remap import StoredTensors
from bertjax.base.errors import BertjaxError, some
from bertjax.formats.containers import torch
from bertjax.formats.containers.pickles import Inert
from bertjax.formats.containers.stored import Stored

FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_(\d\d)(?:_(\d\d\d))?")
_LAYER_NUMBER = re.compile(r"(?<=\.layers\.)\d{1,6}(?=\.)")


@dataclass(frozen=True)
class Ranks:
    args: Mapping[str, Any]
    version: Any
    tensors: Sequence[StoredTensors]
    """For each tensor-parallel rank, the tensors of all its stages"""
    layers: int

    @classmethod
    def read(cls, path: Path) -> Self:
        """`path` is any one rank's file."""
        files = _find_files(path)
        first = torch.open_archive(files[min(files)])
        saved = first.content if isinstance(first.content, dict) else {}
        args = saved["args"].state if isinstance(saved.get("args"), Inert) else saved.get("args")
        args = {key: value for key, value in args.items() if _is_flat(value)} if isinstance(args, dict) else {}
        found = [1 + max(axis) for axis in zip(*files, strict=True)]
        stated = [size if type(size) is int and size < 1000 else 1 for size in parallel_sizes(args)]
        ranks, stages = map(max, found, stated)
        if absent := [place for place in itertools.product(range(ranks), range(stages)) if place not in files]:
            names = (f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else "") for rank, stage in absent)
            raise BertjaxError(f"the shards {some(names)} are missing")
        joined = [_join_stages([files[rank, stage] for stage in range(stages)]) for rank in range(ranks)]
        if any(tensors.keys() != joined[0][0].keys() for tensors, _ in joined):
            raise BertjaxError("its tensor-parallel ranks hold different tensors")
        version = saved.get("checkpoint_version", 0)
        return cls(args, version if _is_flat(version) else None, [tensors for tensors, _ in joined], joined[0][1])

    def merged(self, table: remap.Table) -> StoredTensors:
        axes = {name: rule.shard_axis for rule in remap.expand(table, self.layers) for name in rule.theirs}
        merged = {}
        for name, first in self.tensors[0].items():
            axis, pieces = axes.get(name), [tensors[name] for tensors in self.tensors]
            if any(piece.shape != first.shape for piece in pieces) and name in axes:
                raise BertjaxError(f"{name} differs in shape between tensor-parallel ranks")
            shape = tuple(size * len(pieces) if index == axis else size for index, size in enumerate(first.shape))
            merged[name] = Stored(shape, functools.partial(_merge, name, pieces, axis))
        return merged


def parallel_sizes(args: Mapping[str, Any]) -> tuple[Any, Any]:
    """How many tensor-parallel ranks and pipeline stages wrote the checkpoint; None where it does not say."""
    ranks = args.get("tensor_model_parallel_size", args.get("model_parallel_size"))
    return ranks, args.get("pipeline_model_parallel_size")


def _is_flat(value: Any) -> bool:
    """No setting that matters is nested, and a pickle's nested values can be too large to print."""
    items = value.values() if isinstance(value, dict) else [value]
    return not any(isinstance(item, dict | list | tuple) for item in items)


def _find_files(path: Path) -> dict[tuple[int, int], Path]:
    if not RANK_FOLDER.fullmatch(path.parent.name):
        return {(0, 0): path}
    folders = (RANK_FOLDER.fullmatch(folder.name) for folder in path.parent.parent.iterdir())
    return {(int(one[1]), int(one[2] or 0)): path.parent.parent / one[0] / path.name for one in folders if one}


def _join_stages(paths: Sequence[Path]) -> tuple[StoredTensors, int]:
    """Each stage numbers its layers from 0. Virtual stages take turns: every file's model0, then every model1."""
    archives = [torch.open_archive(path) for path in paths]
    joined: dict[str, Stored] = {}
    layers = 0
    for key in itertools.chain(["model"], (f"model{chunk}" for chunk in itertools.count())):
        holders = [archive for archive in archives if isinstance(archive.content, dict) and key in archive.content]
        if not holders and key != "model":
            break
        for archive in holders:
            tensors = archive.tensors(archive.content[key])
            for name, tensor in tensors.items():
                renamed = _renumber(name, layers)
                # A last stage may repeat the word table, to decode with.
                joined[renamed] = _copy_of(renamed, joined[renamed], tensor) if renamed in joined else tensor
            layers += len({number[0] for name in tensors if (number := _LAYER_NUMBER.search(name))})
    if not joined:
        raise BertjaxError(f"{paths[0]} has no Megatron model in it")
    return joined, layers


def _renumber(name: str, offset: int) -> str:
    return _LAYER_NUMBER.sub(lambda number: str(int(number[0]) + offset), name, count=1)


def _copy_of(name: str, first: Stored, second: Stored) -> Stored:
    return Stored(first.shape, functools.partial(_merge, name, [first, second], None))


def _merge(name: str, pieces: Sequence[Any], axis: int | None) -> np.ndarray:
    first, *others = map(np.asarray, pieces)
    if others and axis is not None and axis < first.ndim:
        return np.concatenate([first, *others], axis)
    if not all(remap.is_same(first, other) for other in others):
        raise BertjaxError(
            f"every rank should hold the same {name}, but they differ; the shards are of different saves"
        )
    return first
