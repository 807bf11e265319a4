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
    """The contents of a checkpoint's files, with the pipeline stages joined."""

    args: Mapping[str, Any]
    version: Any
    tensors: Sequence[StoredTensors]
    """Holds, for each tensor-parallel rank, the tensors of all its stages."""
    layers: int

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the files of every rank, given any one of them."""
        files = _find_files(path)
        saved = torch.open_archive(files[min(files)]).content
        if not isinstance(saved, dict):
            saved = {}
        args = _flat_args(saved.get("args"))
        ranks, stages = _count_files(files, args)
        joined = [_join_stages([files[rank, stage] for stage in range(stages)]) for rank in range(ranks)]
        first_tensors, layers = joined[0]
        if any(tensors.keys() != first_tensors.keys() for tensors, _ in joined):
            raise BertjaxError("its tensor-parallel ranks hold different tensors")
        version = saved.get("checkpoint_version", 0)
        if not _is_flat(version):
            version = None
        return cls(args, version, [tensors for tensors, _ in joined], layers)

    def merged(self, table: remap.Table) -> StoredTensors:
        """Return each tensor whole: the ranks' pieces, joined along the axis that its rule gives."""
        axes = {name: rule.shard_axis for rule in remap.expand(table, self.layers) for name in rule.theirs}
        merged = {}
        for name, first in self.tensors[0].items():
            axis = axes.get(name)
            pieces = [tensors[name] for tensors in self.tensors]
            if any(piece.shape != first.shape for piece in pieces) and name in axes:
                raise BertjaxError(f"{name} differs in shape between tensor-parallel ranks")
            shape = tuple(size * len(pieces) if index == axis else size for index, size in enumerate(first.shape))
            merged[name] = Stored(shape, functools.partial(_merge, name, pieces, axis))
        return merged


def parallel_sizes(args: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return how many tensor-parallel ranks and pipeline stages wrote the checkpoint, or None for each unstated."""
    ranks = args.get("tensor_model_parallel_size", args.get("model_parallel_size"))
    return ranks, args.get("pipeline_model_parallel_size")


def _flat_args(args: Any) -> dict[str, Any]:
    """Return the saved arguments, which are a Namespace or a dict, without the nested ones."""
    if isinstance(args, Inert):
        args = args.state
    if not isinstance(args, dict):
        return {}
    return {key: value for key, value in args.items() if _is_flat(value)}


def _count_files(files: Mapping[tuple[int, int], Path], args: Mapping[str, Any]) -> tuple[int, int]:
    """Return the numbers of ranks and of stages, and check that each pair of them has its file."""
    present = [1 + max(axis) for axis in zip(*files, strict=True)]
    stated = [size if type(size) is int and size < 1000 else 1 for size in parallel_sizes(args)]
    ranks, stages = map(max, present, stated)
    absent = []
    for rank, stage in itertools.product(range(ranks), range(stages)):
        if (rank, stage) not in files:
            absent.append(f"mp_rank_{rank:02d}_{stage:03d}" if stages > 1 else f"mp_rank_{rank:02d}")
    if absent:
        raise BertjaxError(f"the shards {some(absent)} are missing")
    return ranks, stages


def _is_flat(value: Any) -> bool:
    """Return whether a value has no nesting. No setting that matters has any, and it can be too large to print."""
    items = value.values() if isinstance(value, dict) else [value]
    return not any(isinstance(item, dict | list | tuple) for item in items)


def _find_files(path: Path) -> dict[tuple[int, int], Path]:
    """Return the checkpoint's files by their rank and stage."""
    if not RANK_FOLDER.fullmatch(path.parent.name):
        return {(0, 0): path}
    files = {}
    for folder in path.parent.parent.iterdir():
        match = RANK_FOLDER.fullmatch(folder.name)
        if match:
            rank, stage = match.groups(default="0")
            files[int(rank), int(stage)] = folder / path.name
    return files


def _join_stages(paths: Sequence[Path]) -> tuple[StoredTensors, int]:
    """Return the tensors of one rank's stages, and how many layers they make.

    Each stage numbers its layers from 0. Virtual stages take turns: every file's model0, then every model1.
    """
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
                if renamed in joined:  # a last stage may repeat the word table, to decode with
                    tensor = _copy_of(renamed, joined[renamed], tensor)
                joined[renamed] = tensor
            numbers = [_LAYER_NUMBER.search(name) for name in tensors]
            layers += len({number[0] for number in numbers if number})
    if not joined:
        raise BertjaxError(f"{paths[0]} has no Megatron model in it")
    return joined, layers


def _renumber(name: str, offset: int) -> str:
    return _LAYER_NUMBER.sub(lambda number: str(int(number[0]) + offset), name, count=1)


def _copy_of(name: str, first: Stored, second: Stored) -> Stored:
    """Return a tensor that is stored twice. Reading it checks that the two agree."""
    return Stored(first.shape, functools.partial(_merge, name, [first, second], None))


def _merge(name: str, pieces: Sequence[Any], axis: int | None) -> np.ndarray:
    """Join the pieces along `axis` or, with no axis, check that they are all the same."""
    first, *others = map(np.asarray, pieces)
    if others and axis is not None and axis < first.ndim:
        return np.concatenate([first, *others], axis)
    if not all(remap.is_same(first, other) for other in others):
        raise BertjaxError(
            f"every rank should hold the same {name}, but they differ; the shards are of different saves"
        )
    return first
