"""Which of a folder's files a new model takes the place of."""

from collections.abc import Collection
from pathlib import Path

from bertjax.base import storage
from bertjax.base.overlap import matches

CONFIGS = (
    "bertjax.json",
    "config.json",
    "bert_config.json",
    "adapter_config.json",
    "latest_checkpointed_iteration.txt",
)


def is_config(name: str) -> bool:
    """Whether it is the file by which programs know that a folder has a model."""
    return name in CONFIGS


def has_weights(names: Collection[str]) -> bool:
    """Of a model's files, whether any is more than settings and a vocabulary."""
    return any(Path(name).suffix not in ("", ".json", ".txt", ".md", ".model") for name in names)


def files_matching(folder: Path, patterns: Collection[str]) -> set[str]:
    """By their paths from `folder`. A folder that is named like one of them is the user's."""
    if storage.is_remote(folder):
        names = storage.sizes_in(folder)
        return {name for name in names if any(matches(name.split("/"), one.split("/")) for one in patterns)}
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in found if not path.is_dir()}
