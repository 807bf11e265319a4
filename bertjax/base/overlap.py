"""Globs: finding whether one stands for a file that is about to be written, by any of the file's names."""

import glob
import os
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from bertjax.base import storage


def matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Say whether a path fits a glob, with both split at their slashes. The path need not exist."""
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


def first_reached(pattern: str, outputs: Collection[Path]) -> Path | None:
    """Return the first of `outputs` that the glob stands for now, or will once it is written."""
    if storage.is_remote(pattern):
        wanted = str(storage.as_path(pattern)).split("/")
        return next((output for output in outputs if matches(str(output).split("/"), wanted)), None)
    local = [output for output in outputs if not storage.is_remote(output)]
    if not local:
        return None
    starts = _starts(Path(pattern).parts)
    matched_files = set()
    if any(map(_identity, local)):  # a glob may be large, and is expanded only if an output exists
        matched_files = {_identity(name) for name in _expand(pattern)} - {None}
    for output in local:
        if _identity(output) in matched_files or _will_match(output, starts):
            return output
    return None


def _starts(pattern: Sequence[str]) -> dict[str, set[Sequence[str]]]:
    """Map the true name of each folder that a start of the glob leads to, to the ends that are left to match."""
    starts: dict[str, set[Sequence[str]]] = {}
    for count in range(len(pattern)):
        for folder in _expand(f"{Path(*pattern[:count])}{os.sep}"):
            starts.setdefault(os.path.realpath(folder), set()).add(pattern[count:])
    return starts


def _will_match(output: Path, starts: dict[str, set[Sequence[str]]]) -> bool:
    """Say whether the output will fit the glob. It may be a link, so its target's name is tried as well as its own."""
    link = Path(os.path.realpath(output.parent), output.name)
    target = Path(os.path.realpath(output))
    for path in link, target:
        for folder in path.parents:
            parts = path.relative_to(folder).parts
            if any(matches(parts, end) for end in starts.get(str(folder), ())):
                return True
    return False


def _expand(pattern: str) -> list[str]:
    return glob.glob(pattern, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)


def _identity(path: str | Path) -> tuple[int, int] | None:
    """Return what all names and links of one regular file share, or None for anything else."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file may raise)
        return None
    details = Path(path).stat()
    return details.st_dev, details.st_ino
