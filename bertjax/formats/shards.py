"""Weights in one file, or in several with an index. Transformers and PaddleNLP shard every container this way."""

from collections.abc import Callable, Iterable
from pathlib import Path

from bertjax.architectures.remap import StoredTensors
from bertjax.base.errors import BertjaxError, some
from bertjax.base.files import read_json
from bertjax.base.notices import notice

INDEX = ".index.json"


def suffix(path: Path) -> str:
    """Return the ending of a file of weights, or of the files that an index lists."""
    return Path(path.name.removesuffix(INDEX)).suffix


def patterns(*names: str) -> list[str]:
    """Return globs that match each of these files, its index and its shards."""
    globs = []
    for name in names:
        path = Path(name)
        globs += [path.name, path.name + INDEX, f"{path.stem}-*-of-*{path.suffix}"]
    return globs


def find(folder: Path, names: Iterable[str]) -> Path | None:
    """Return the first of these files that the folder has, whole or as an index."""
    for name in names:
        whole = folder / name
        index = folder / (name + INDEX)
        if whole.exists() and index.exists():
            notice(f"{folder} has both {name} and shards; reading {name}, as Transformers does")
        if whole.exists():
            return whole
        if index.exists():
            return index
    return None


def read(path: Path, read_file: Callable[[Path], StoredTensors]) -> StoredTensors:
    """Return the tensors of one file or, given an index, of all its shards."""
    if not path.name.endswith(INDEX):
        return read_file(path)
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise BertjaxError(f"{path} has no weight_map")
    names = sorted({Path(str(name)).name for name in weight_map.values()})
    absent = [name for name in names if not (path.parent / name).is_file()]
    if absent:
        raise BertjaxError(f"{path.parent} lacks the shards {some(absent)}; download them again")
    tensors: dict = {}
    for name in names:
        shard = read_file(path.parent / name)
        repeated = [key for key in shard if key in tensors]
        if repeated:
            raise BertjaxError(
                f"{path.parent / name} repeats {some(repeated)} of another shard; they are of different saves"
            )
        tensors.update(shard)
    if len(tensors) < len(weight_map):
        raise BertjaxError(f"{path} lists {len(weight_map)} tensors, and its shards hold only {len(tensors)}")
    return tensors
