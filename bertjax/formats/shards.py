"""Weights in one file, or in several with an index. Transformers and PaddleNLP shard every container this way."""

from collections.abc import Callable, Iterable
from pathlib import Path

from bertjax.architectures.remap import StoredTensors
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_json
from bertjax.base.notices import notice

INDEX = ".index.json"


def suffix(path: Path) -> str:
    """The ending of a file of weights, or of those that an index lists."""
    return Path(path.name.removesuffix(INDEX)).suffix


def patterns(*names: str) -> list[str]:
    """Match each of these files, its index and its shards."""
    kinds = ("", ""), ("", INDEX), ("-*-of-*", "")
    return [f"{Path(name).stem}{shard}{Path(name).suffix}{index}" for name in names for shard, index in kinds]


def find(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of these files that the folder has, whole or as an index."""
    for name in names:
        whole, index = folder / name, folder / (name + INDEX)
        if whole.exists() and index.exists():
            notice(f"{folder} has both {name} and shards; reading {name}, as Transformers does")
        if whole.exists() or index.exists():
            return whole if whole.exists() else index
    return None


def read(path: Path, read_one: Callable[[Path], StoredTensors]) -> StoredTensors:
    if not path.name.endswith(INDEX):
        return read_one(path)
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise BertjaxError(f"{path} has no weight_map")
    names = sorted({Path(str(name)).name for name in weight_map.values()})
    if absent := [name for name in names if not (path.parent / name).is_file()]:
        raise BertjaxError(f"{path.parent} lacks the shards {some(absent)}; download them again")
    tensors: dict = {}
    for name in names:
        shard = read_one(path.parent / name)
        if repeated := [key for key in shard if key in tensors]:
            raise BertjaxError(
                f"{path.parent / name} repeats {some(repeated)} of another shard; they are of different saves"
            )
        tensors.update(shard)
    if len(tensors) < len(weight_map):
        raise BertjaxError(f"{path} lists {len(weight_map)} tensors, and its shards hold only {len(tensors)}")
    return tensors
